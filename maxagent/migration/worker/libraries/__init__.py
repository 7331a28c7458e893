"""The child that finds which parts of a library the examples reach."""
