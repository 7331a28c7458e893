"""What a Pallas kernel's time depends on, read from its jaxpr.

`summary` joins the two halves: the cycles of each grid step (`step_cycles`), and the cost of its copies (`copies`).
The cycles are those of each `basic_block`, in which `operations` prices one equation at a time, and `registers` follows
how its values lie in the vector registers.
"""
