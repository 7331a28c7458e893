"""Everything that imports JAX. It runs only in confined children."""
