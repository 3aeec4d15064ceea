apiVersion: 1
providers:
  - {name: Tallygate, type: file, options: {path: /etc/dashboards}}
