"""The one exception that callers are expected to catch."""


class InputError(Exception):
    """The input or the set-up is wrong. The message names the cause and the fix."""
