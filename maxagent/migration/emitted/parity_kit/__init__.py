"""The parity tests that are left in `OUT`, and the helpers that they share with the verifier.

These files are copied as they are, with this package's name cut from their imports.
"""
