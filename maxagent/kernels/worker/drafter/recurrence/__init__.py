"""Loops over time whose state stays in VMEM: state-space models, gated recurrences and the delta rule.

`axes` names the axes in a `scan`'s body, `region` makes tiles of it and of the steps around it, and `layout` decides
which axes lie in registers. `planning` puts a `kernel` in the loop's place, and `writer` writes that. `associative`
has a reference's associative scans traced as such loops.
"""
