"""Decisions about a call. Nothing here does I/O."""
