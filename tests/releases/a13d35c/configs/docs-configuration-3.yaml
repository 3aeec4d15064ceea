providers:
  anthropic: {api_key: "${ANTHROPIC_API_KEY}"}
catalog:
  anthropic/claude-sonnet-4-5:
    prices:
      - from: 2026-07-01
        input: 2.70
        output: 13.50
        cache_read: 0.27
        cache_write: 3.375     # the default lifetime
        cache_write_1h: 5.40
        web_search: 10         # per thousand searches
        long_context: {above: 200000, input: 5.40, output: 20.25}
        service_tiers:
          fast: {input: 16.20, output: 81}
