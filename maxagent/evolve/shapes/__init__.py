"""Serving many shapes with a few kernels.

`dispatch.py` takes the winners of a job's searches and decides which kernel serves which sizes. `partition.py` cuts a
range into pieces by the times that `tuning.py` finds, `checking.py` checks each kernel over its pieces, and
`formulas.py` finds how a call's arguments give the sizes away. All of them judge through `judges.py`.
"""
