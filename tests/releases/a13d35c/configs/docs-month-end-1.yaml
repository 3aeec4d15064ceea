providers:
  openai:
    api_key: "${OPENAI_API_KEY}"
    discount: 10%
  anthropic:
    api_key: "${ANTHROPIC_API_KEY}"
    discount:
      - {from: 2026-01-01, percent: 8}
      - {from: 2026-10-01, percent: 12.5}
