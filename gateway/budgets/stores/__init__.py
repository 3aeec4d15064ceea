"""The two stores that count budgets and rate limits: in the process, and in Redis."""
