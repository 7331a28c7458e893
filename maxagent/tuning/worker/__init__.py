"""The code of tuning that imports JAX. It runs only in confined children."""
