# The models that the examples name. Try one with:
#   tallygate policy test --config policies/examples/tallygate.yaml policies/examples/canary.yaml
providers:
  openai:    {api_key: "${OPENAI_API_KEY}"}
  anthropic: {api_key: "${ANTHROPIC_API_KEY}"}
  azure-eu:  {kind: azure, base_url: "https://acme-eu.openai.azure.com", api_key: "${AZURE_EU_KEY}"}

models:
  cheap: openai/gpt-5-mini
  smart:
    deployments: [openai/gpt-5.4, azure-eu/gpt-5.4]
    fallback: [anthropic/claude-sonnet-4-6, local]
  smart-next: openai/gpt-5.5
