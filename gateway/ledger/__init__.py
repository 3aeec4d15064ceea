"""The record of every attempt: a local journal first, then rows and rollups in SQL."""
