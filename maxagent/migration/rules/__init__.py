"""The libcst rewriter, and its tables. A new operator is one row in a table."""
