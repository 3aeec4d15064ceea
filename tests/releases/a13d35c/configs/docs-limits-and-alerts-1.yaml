alerts:
  thresholds: [50, 80, 100]
  webhooks:
    - {url: "https://ops.example.com/tallygate", secret: "${ALERT_SECRET}"}
  slack:
    - "${SLACK_WEBHOOK_URL}"
