"""A fitted model as one SELECT that SQLite and PostgreSQL both run."""
