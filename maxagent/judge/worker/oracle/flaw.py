"""The error for inputs on which nothing can be checked."""


class Flaw(Exception):
    """Says why a variant of the inputs cannot tell right from wrong."""
