"""Keeps the counters that enforce budgets equal to the ledger, through any failure."""
