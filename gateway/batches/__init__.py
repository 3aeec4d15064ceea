"""Files and batches at OpenAI and Anthropic, under the same rules, budgets and ledger."""
