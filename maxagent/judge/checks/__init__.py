"""Checking a traced kernel's outputs against the reference's, at the shapes that the time limit allows."""
