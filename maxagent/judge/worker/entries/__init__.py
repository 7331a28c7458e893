"""The functions that the pipeline has a child run."""
