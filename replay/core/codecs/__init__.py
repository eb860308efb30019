"""How encoded columns turn rows into records, and where the records are kept."""
