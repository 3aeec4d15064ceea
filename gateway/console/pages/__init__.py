"""The pages of the console: rendered on the server, with no script."""
