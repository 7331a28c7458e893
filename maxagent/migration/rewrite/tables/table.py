"""All the rows, by name."""

from collections import defaultdict

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.handlers import autocast, training
from maxagent.migration.rewrite.tables import arithmetic, creation, functional, layout, libraries
from maxagent.migration.rewrite.tables.rule import Row, Same


def _index(*tables: list[Row]) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for table in tables:
        for row in table:
            for name in row.names.split():
                for full_name in [name] if "." in name else [f"torch.{name}", f"Tensor.{name}"]:
                    rows[full_name].append(row)
    return dict(rows)


ROWS = _index(
    *(arithmetic.ELEMENTWISE, arithmetic.REDUCTIONS, arithmetic.LINEAR_ALGEBRA),
    *(layout.SHAPES, layout.JOINING, layout.INDEXING),
    *(creation.CREATION, creation.RANDOM, creation.INITIALISERS, creation.CONVERSIONS, creation.RUNTIME),
    *(functional.FUNCTIONAL, functional.MODULE_METHODS, training.TRAINING, libraries.PLUMBING),
    autocast.AUTOCAST,
    [Same(f"nn.{name}", name, returns=tag.MODULE) for name in sorted(support_library.layer_names())],
)


def rows_for(name: str) -> list[Row]:
    """An in-place name, which ends in an underscore, falls back on the rows of the plain one."""
    return ROWS.get(name) or ROWS.get(name.removesuffix("_"), [])


def is_known(name: str) -> bool:
    return bool(rows_for(name)) or name in creation.VALUES


def result_of(name: str) -> str | None:
    if creation.VALUES.get(name) in creation.DTYPES.values() and name not in ROWS:
        return tag.DTYPE
    return next((row.returns for row in rows_for(name)), None)


def draws(name: str) -> bool:
    return any(row.draws for row in rows_for(name))
