"""What runs in the judge's child processes. No other part of the judge imports JAX or FlyDSL."""
