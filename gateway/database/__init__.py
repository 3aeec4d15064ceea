"""The SQL database: its tables, its connections and its migrations."""
