"""Which tensors share memory, and so what else must change when PyTorch code writes to one in place.

A JAX array cannot be changed. So after `row = x[0]`, the write `row += 1` must be followed by code that puts `row`
back into `x`. This package plans that, and `handlers/` emits it. It works in two stages:

1. `alias_analysis.py` finds what shares memory. `flow.py` computes an `AliasState` (`state.py`) before each statement
   of a control-flow graph (`control_flow.py`), from the origin of each expression (`origins.py`, `view_operators.py`
   and `places.py`).
2. `planner.py` finds each write (`writes.py`, `in_place_calls.py`) and plans what must follow it: inside its function
   (`scope_plan.py`, `write_back.py`, `evaluation_order.py`), and in the function's callers (`hand_back.py`).

Both stages ask `callees.py` and `layers.py` what a call may run.
"""
