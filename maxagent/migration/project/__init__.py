"""Reading `SRC` and writing `OUT`."""
