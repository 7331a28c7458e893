"""How `shard` splits parameters over a mesh. Both tables are yours to edit."""

# The mesh axis that splits each logical axis. None keeps it whole. Where a mesh axis does not divide its logical axis,
# or a parameter has no logical axis for it, it splits another axis of that parameter.
MESH_AXES: dict[str, str | None] = {
    "embed": "fsdp",  # The residual stream.
    "vocab": "tensor",
    "heads": "tensor",
    "mlp": "tensor",
    "expert": "expert",
    "in_channels": "fsdp",
    "out_channels": "tensor",
    "window": None,  # A convolution's height, width and so on.
}

# The logical axes of parameters, by class and by path within it, as inferred from their use in the examples.
# `*` stands for a path's first indices, None is an axis without a name, and an outer class overrides an inner one.
# A parameter that is not listed, as none is after `--no-verify`, is split along its longest axis that divides.
LOGICAL_AXES: dict[str, dict[str, tuple[str | None, ...]]] = {}
