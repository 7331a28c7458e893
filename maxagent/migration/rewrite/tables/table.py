"""The rows of all the tables, by the operator's short name."""

from collections import defaultdict

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables import (
    autocast,
    constants,
    conversions,
    creation,
    elementwise,
    functional,
    indexing,
    libraries,
    linear_algebra,
    modules,
    parallel,
    reductions,
    runtime,
    sampling,
    shapes,
    training,
)
from maxagent.migration.rewrite.tables.rule import Row


def _index(*tables: list[Row]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for table in tables:
        for row in table:
            for name in row.names.split():
                for full_name in [name] if "." in name else [f"torch.{name}", f"Tensor.{name}"]:
                    rows[full_name].append(row)
    return dict(rows)


ROWS = _index(
    elementwise.ELEMENTWISE,
    reductions.REDUCTIONS,
    linear_algebra.LINEAR_ALGEBRA,
    shapes.SHAPES,
    shapes.JOINING,
    indexing.INDEXING,
    creation.CREATION,
    sampling.RANDOM,
    sampling.INITIALISERS,
    conversions.CONVERSIONS,
    runtime.RUNTIME,
    functional.FUNCTIONAL,
    modules.MODULE_METHODS,
    training.TRAINING,
    parallel.PARALLEL,
    libraries.PLUMBING,
    autocast.AUTOCAST,
    modules.LAYERS,
)


def rows_for(name: str) -> list[Row]:
    """Return an operator's rows, in the order in which to try them.

    An in-place name, which ends in an underscore, falls back on the rows of the plain one.
    """
    return ROWS.get(name) or ROWS.get(name.removesuffix("_"), [])


def is_known(name: str) -> bool:
    """Return whether this name of PyTorch's has a translation."""
    return bool(rows_for(name)) or name in constants.VALUES


def result_tag_of(name: str) -> str | None:
    """Return the tag of what the operator returns, or of the dtype that the name is, or else None."""
    if constants.VALUES.get(name) in constants.DTYPES.values() and name not in ROWS:
        return tag.DTYPE
    return next((row.returns for row in rows_for(name)), None)


def draws(name: str) -> bool:
    """Return whether the operator's new code may draw random numbers."""
    return any(row.draws for row in rows_for(name))
