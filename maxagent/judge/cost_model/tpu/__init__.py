"""The rates and fitted constants of a TPU."""
