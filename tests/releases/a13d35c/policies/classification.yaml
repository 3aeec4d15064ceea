# A label needs little thought and few tokens.
rules:
  - name: classifiers-think-little
    when: feature.startsWith("classify")
    reasoning: {effort: low}
    max_tokens: {default: 512, limit: 4096}
    sampling: {temperature: 0}

tests:
  - given:  {feature: classify-ticket, model: smart, effort: high}
    expect: {effort: low, max_tokens: 512}
  - given:  {feature: draft-reply, model: smart, max_tokens: 8000}
    expect: {rules: [], max_tokens: 8000}
