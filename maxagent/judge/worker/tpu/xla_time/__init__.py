"""The time of what is left to XLA, from a jaxpr: its values, how XLA would fuse them, and what each fusion takes."""
