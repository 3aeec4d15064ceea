"""Connections to the database and to Redis, the tables, and the key-value store."""
