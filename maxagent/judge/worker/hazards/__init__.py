"""Faults that may leave the output right: races, and accesses out of bounds."""
