"""A TPU that is not there, with JAX alone: what the chip would refuse, and how long a program would take on it."""
