"""The request pipeline and its HTTP routes."""
