# Pay once for a question, try the cheap model first, and run night work at half price.
rules:
  - name: remember-faq
    when: feature == "faq"
    cache: {ttl: 1h, semantic: openai/text-embedding-3-small}
  - name: cheap-first
    when: feature == "extract" && model == "smart" && !stream
    cascade: {first: cheap, retry: true}
  - name: nightly-jobs
    when: team == "data"
    batch: true

tests:
  - given:  {model: smart, feature: faq}
    expect: {cache: true, batch: false}
  - given:  {model: smart, feature: extract}
    expect: {cascade: [cheap], route: smart}
  - given:  {model: smart, feature: extract, stream: true}
    expect: {rules: []}
  - given:  {model: cheap, team: data}
    expect: {batch: true, cache: false}
