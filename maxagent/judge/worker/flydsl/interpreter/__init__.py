"""An interpreter of FlyDSL's lowered IR, which also finds races and counts a launch's work.

Many waves run at once, as the rows of NumPy arrays. A value has a row for each lane and a column for each element, or a
single row if it is the same in all lanes. A mask says which lanes are active.

From the top down:

- `machine` runs a program's launches, in batches of workgroups.
- `control` runs a block of operations. It has the branches and loops, and joins the tables of all other operations.
- `arith`, `gpu`, `llvm`, `mfma`, `rocdl`, `vector` and `waits` each have a table. A new operation is a row in one.
- `waves` is the state that those operations work on. `tally` counts what they do, and `launch` describes their grid.
- `global_memory` and `lds` hold the bytes and detect races. `in_flight` follows the accesses that no wait has covered.
- `access`, `dataflow` and `findings` are shared by these.
"""
