catalog:
  anthropic/claude-sonnet-4-5:
    prices:
    - input: 2
      output: 10
  anthropic/m:
    prices:
    - input: 1
      output: 10
  openai/m:
    prices:
    - input: 1
      output: 10
  openai/rejected:
    prices:
    - input: 1
      output: 10
policies:
- policy.yaml
providers:
  anthropic:
    api_key: sk-provider-secret-0123456789
    base_url: ${PROVIDER_URL}
  openai:
    api_key: sk-provider-secret-0123456789
    base_url: ${PROVIDER_URL}/v1
