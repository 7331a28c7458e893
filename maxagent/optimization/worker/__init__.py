"""Children that import the user's model."""
