"""What is copied into the result, and runs in MaxText's environment."""
