rules:
  - name: strict-in-staging
    when: key.startsWith("staging")
    lint: deny
  - name: mend-the-agents
    when: team == "agents"
    lint: {mode: warn, repair: [markers, cache_key, tool_order], drop: x-anthropic-billing-header}
