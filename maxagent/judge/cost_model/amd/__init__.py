"""The time of a launch on an AMD GPU, from its assembly and a count of its work."""
