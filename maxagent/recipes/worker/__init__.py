"""The code that imports JAX and the user's model. It runs in a confined child."""
