"""`reins copy-database`: copies the database into an empty one on PostgreSQL, all or nothing."""
