providers:
  openai:    {api_key: "${OPENAI_API_KEY}"}
  anthropic: {api_key: "${ANTHROPIC_API_KEY}"}
  gpu:       {kind: openai-compatible, base_url: "http://localhost:8000/v1"}

models:
  fast: openai/gpt-5-mini
  smart:
    deployments:
      - {model: openai/gpt-5.5, weight: 3}
      - {model: gpu/qwen3-32b}
    fallback: [local]

catalog:
  gpu/qwen3-32b:
    context_window: 32768
    max_output_tokens: 8192
    prices:
      - {from: 2026-01-01, input: 0.20, output: 0.60, cache_read: 0.02}

max_tokens: {limit: 64000}
timezone: Europe/Berlin
