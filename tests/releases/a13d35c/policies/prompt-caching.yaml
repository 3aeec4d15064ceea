# Staging finds out at once when a prompt breaks the cache. Agents get theirs repaired.
rules:
  - name: strict-in-staging
    when: key.startsWith("staging")
    lint: deny
  - name: mend-the-agents
    when: team == "agents"
    lint: {mode: warn, repair: [markers, cache_key, tool_order], drop: x-anthropic-billing-header}

tests:
  - given:  {team: agents, key: staging-1, model: smart}
    expect: {lint: deny, rules: [strict-in-staging, mend-the-agents]}
  - given:  {team: agents, model: smart}
    expect: {lint: warn}
  - given:  {team: support, model: smart}
    expect: {lint: observe}
