# A tenth of users get the next model, and keep it. Raise the share, and they still do.
rules:
  - name: next-model-canary
    when: model == "smart" && team != "payments"
    split: {smart-next: 10%}
    split_by: user
  - name: next-model-for-all
    when: model == "smart"
    route: smart-next
    shadow: true

tests:
  - given:  {team: search, user: user-2, model: smart}
    expect: {route: smart-next}
  - given:  {team: search, user: user-1, model: smart}
    expect: {route: smart, shadow: [next-model-for-all]}
  - given:  {team: payments, user: user-2, model: smart}
    expect: {route: smart}
