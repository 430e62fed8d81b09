"""The database: engines, transactions, the writer and migrations."""
