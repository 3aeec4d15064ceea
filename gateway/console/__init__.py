"""The admin API, and the web console that is built on it."""
