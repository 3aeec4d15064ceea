rules:
  - name: remember-faq
    when: feature == "faq"
    cache:
      ttl: 1h
      semantic: {model: openai/text-embedding-3-small, threshold: 0.92}
