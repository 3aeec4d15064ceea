"""Measures a model with real calls, made through a gateway."""
