providers:
  openai:    {api_key: "${OPENAI_API_KEY}"}
  azure:     {base_url: "https://acme.openai.azure.com", api_key: "${AZURE_OPENAI_API_KEY}"}
  anthropic: {api_key: "${ANTHROPIC_API_KEY}"}
models:
  smart:
    deployments: [{model: openai/gpt-5.4, weight: 3}, azure/gpt-5.4]
    strategy: weight
    first_byte: 15s
    retries: 1
    fallback: [anthropic/claude-sonnet-4-6]
