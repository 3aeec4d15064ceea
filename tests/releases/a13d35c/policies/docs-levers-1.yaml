rules:
  - name: remember-faq
    when: feature == "faq"
    cache: {ttl: 1h}
