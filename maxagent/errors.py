"""The one exception that callers are expected to catch, and its kind that stops a whole job."""


class InputError(Exception):
    """The input or the set-up is wrong. The message names the cause and the fix."""


class Outage(InputError):
    """The machine or the cluster is at fault, so no other job would fare better."""
