"""What the rules need to know about a project: its names, its values, and who needs random numbers."""
