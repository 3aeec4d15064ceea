"""The gateway process: wiring, routes, reloading, workers and health."""
