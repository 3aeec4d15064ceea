"""A policy tried out with no call made: on its own tests, on one request, or on the ledger."""
