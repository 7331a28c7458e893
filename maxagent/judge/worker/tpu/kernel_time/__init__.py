"""The time of a Pallas kernel, from its jaxpr: the cycles of each grid step, and what its copies move."""
