# Some calls stay in the EU or on this machine, even when a provider is down.
rules:
  - name: eu-only
    when: team in ["payments", "health"] || ("region" in tags && tags.region == "eu")
    allow: {providers: ["*-eu", local]}

tests:
  - name: the fallbacks obey it too
    given:  {team: health, model: smart}
    expect: {models: [azure-eu/gpt-5.4, local/HuggingFaceTB/SmolLM2-135M-Instruct]}
  - name: naming a model is no way round it
    given:  {team: search, model: claude-sonnet-4-6, tags: {region: eu}}
    expect: {deny: true}
  - given:  {team: search, model: claude-sonnet-4-6}
    expect: {models: [anthropic/claude-sonnet-4-6]}
