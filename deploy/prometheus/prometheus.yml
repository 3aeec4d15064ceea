global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tallygate
    authorization: {credentials_file: /run/secrets/metrics_token}
    static_configs:
      - targets: ["gateway-1:4000", "gateway-2:4000"]
