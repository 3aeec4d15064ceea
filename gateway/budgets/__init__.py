"""Budgets and rate limits, and the stores that count against them."""
