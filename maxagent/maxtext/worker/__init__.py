"""The code that runs in confined children."""
