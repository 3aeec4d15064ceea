lint:
  memory: 64MB
  targets:
    - {team: support, hit_rate: 80%}
    - {team: support, feature: triage, hit_rate: 60%, min_requests: 100}
