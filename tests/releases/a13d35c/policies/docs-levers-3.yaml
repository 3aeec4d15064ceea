rules:
  - name: cheap-first
    when: feature == "extract"
    cascade:
      first: [local, openai/gpt-5-mini]
      condition: json.confidence >= 0.8
      retry: true
