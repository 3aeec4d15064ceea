"""The response cache: what makes two calls the same, and where their answer is kept."""
