console:
  url: https://llm.example.com
  session: 8h
  oidc:
    issuer: https://login.example.com/realms/acme
    client_id: tallygate
    client_secret: "${OIDC_SECRET}"
    scopes: [profile, email]
    groups_claim: groups
    groups:
      platform: admin
      controlling: finance
      support-leads: {role: viewer, teams: [support]}
