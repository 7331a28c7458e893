"""An interpreter of FlyDSL's lowered IR. A value is a NumPy array of lanes by elements, with one row if it is uniform.

Each dialect's module has a table of its operations, and `control` joins them.
"""
