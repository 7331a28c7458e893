"""What runs in child processes, since it imports JAX."""
