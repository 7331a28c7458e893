"""Holding the migrated code against what the original did."""
