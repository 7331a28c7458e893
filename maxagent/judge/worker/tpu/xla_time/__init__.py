"""The time of the operations that are left to XLA, from a jaxpr.

`timeline` runs these steps, which imitate XLA's own:

1. `graph` inlines calls and drops repeated and unused operations.
2. `layouts` chooses how each array is padded.
3. `fusion` groups the operations into fusions.
4. `residency` keeps small values in VMEM between fusions.
5. `operations`, `traffic` and `links` count each fusion's work, its bytes, and what it sends to other devices.
"""
