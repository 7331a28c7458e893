"""Attention without a softmax, `((q @ k.T) * decay) @ v`, as in retention and in state-space duality.

`reading` finds the form in a region, `masks` what its positions hide, and `chunks` whether a state can stand for all
earlier keys. `planning` puts a `kernel` in its place, and `writer` writes that.
"""
