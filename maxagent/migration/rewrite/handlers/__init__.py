"""The rewriting of each kind of statement and expression."""
