# As the budget runs out, answers get worse instead of stopping.
rules:
  - name: save-the-last-tenth
    when: model == "smart" && budget_used > 0.9
    route: cheap
  - name: local-when-spent
    when: '!tools && !images'
    on_budget_spent: local

tests:
  - given:  {model: smart, budget_used: 0.5}
    expect: {route: smart, on_budget_spent: local}
  - given:  {model: smart, budget_used: 0.95}
    expect: {route: cheap}
  - given:  {model: smart, tools: true}
    expect: {rules: []}
