providers:
  azure:   {base_url: "https://acme.openai.azure.com", api_key: "${AZURE_OPENAI_API_KEY}"}
  vertex:  {project: acme, location: europe-west4}
  bedrock: {region: eu-west-1}
catalog:
  azure/support-bot: {base_model: gpt-5.4}
