"""What every handler builds on: the context of a file, and code templates."""
