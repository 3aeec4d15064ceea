"""Metrics, traces, logs and alerts."""
