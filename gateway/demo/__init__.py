"""A console to try, on three months of made-up traffic."""
