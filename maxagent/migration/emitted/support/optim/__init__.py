"""Training: gradients, optimisers on optax, and schedules of the learning rate."""
