"""Replacing single functions of a migration, and keeping those replacements."""
