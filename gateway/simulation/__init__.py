"""Runs policies and estimates with no gateway: tests, explanations and replays."""
