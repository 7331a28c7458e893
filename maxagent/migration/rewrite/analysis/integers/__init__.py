"""Where integers need 64 bits. PyTorch's default is int64 and JAX's is int32, which the new code keeps where it can.

regions.py      `Int64Regions`: which classes, functions and values of the new code hold int64
overflow.py     `Overflow`: which operations may overflow int32
inputs.py       `InputDependence`: which values come from an input, so that the source does not bound them
operations.py   the operands of an operation, its constants, and what becomes of its result
"""
