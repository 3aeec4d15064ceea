"""Budgets, and the holds that make a hard one a ceiling."""
