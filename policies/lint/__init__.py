"""The prefix lint: what broke a provider's prompt cache, what that cost, and how to fix it."""
