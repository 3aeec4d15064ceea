"""The ways in which a rule can cut the bill for a call."""
