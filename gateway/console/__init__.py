"""The admin API and the web console, which is a face on it."""
