"""The plumbing of included libraries, and the PyTorch functions that little else calls."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol import plumbing
from maxagent.migration.rewrite.tables.rule import Row, Rule

PLUMBING: list[Row] = [
    Rule("plumbing.never", "*args", "False", returns=tag.INT),
    Rule("plumbing.always", "*args, accept_dev=False", "True", returns=tag.INT),
    Rule("init.copy_", "tensor, other", "support.assign(tensor, other)", keeps_dtype=True, writes_variable=True),
]
PLUMBING_VALUES = {
    f"plumbing.{name}": f"support.{name}"
    for name in (*plumbing.CLASSES, *plumbing.FUNCTIONS, *plumbing.DECORATORS, *plumbing.TABLES)
}


def is_in_support(name: str) -> bool:
    """Return whether the name, or what it is an attribute of, is only renamed. Its calls keep their arguments."""
    return ".".join(name.split(".")[:2]) in PLUMBING_VALUES
