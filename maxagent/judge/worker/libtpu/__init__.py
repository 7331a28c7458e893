"""Judging a program with libtpu, the optional TPU compiler, which needs no chip.

Where it is installed it decides what compiles (`compiling`). The schedules that it dumps (`schedule`) give a kernel's
cycles (`step_cycles`), and its optimised HLO gives the time of all else (`hlo_time`, with `hlo_loops`). The same cost
model as without it does the rest. `whole_model` compiles a model for a profile.
"""
