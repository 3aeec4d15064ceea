rules:
  - name: short-support-answers
    when: team == "support"
    max_tokens: {default: 512, limit: 2048}
  - name: save-the-last-tenth
    when: model == "smart" && budget_used > 0.9
    route: local
  - name: no-untagged-production
    when: team == "payments" && feature == ""
    deny: Send an x-tallygate-feature header.

tests:
  - given:  {team: support, model: smart}
    expect: {route: smart, max_tokens: 512}
