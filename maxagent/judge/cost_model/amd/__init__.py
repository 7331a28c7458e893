"""The time of a kernel launch on an AMD GPU. `docs/amd.md` gives the method.

The inputs are the kernel's assembly (`isa`) and a count of what a sample of its workgroups did (`launch`), in which
`memory_access` prices each access. `loop_trips` finds how often each part of the assembly runs, `wave_latency`
simulates one wave, and `timing` combines the limits. `judge/worker/flydsl` produces the inputs.
"""
