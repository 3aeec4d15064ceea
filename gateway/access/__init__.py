"""Teams, and the keys that identify them."""
