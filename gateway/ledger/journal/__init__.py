"""The write-ahead journal: local files that record each attempt until the database has it."""
