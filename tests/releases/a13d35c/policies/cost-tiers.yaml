# The dear model is for work that needs it.
rules:
  - name: small-questions-go-cheap
    when: model == "smart" && input_tokens < 500 && !tools && !images
    route: cheap
  - name: free-plan
    when: '"plan" in tags && tags.plan == "free"'
    route: cheap
    max_tokens: {default: 512, limit: 1024}
  - name: runaway-agents
    when: steps >= 200
    deny: This run has made 200 calls. Start a new one.

tests:
  - given:  {model: smart, input_tokens: 100}
    expect: {route: cheap}
  - given:  {model: smart, input_tokens: 100, tools: true}
    expect: {route: smart, rules: []}
  - given:  {model: smart, input_tokens: 9000, max_tokens: 8000, tags: {plan: free}}
    expect: {route: cheap, max_tokens: 1024}
  - given:  {model: smart, run: nightly, steps: 200}
    expect: {deny: Start a new one}
