"""The admin API. Each endpoint is a typed function, which the console's pages call too."""
