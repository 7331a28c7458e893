"""What runs in fork servers and their children, since it imports JAX."""
