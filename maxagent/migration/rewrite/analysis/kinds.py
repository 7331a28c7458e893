"""The types that inference works with.

A `Kind` is the set of everything that a value may be. Its members are the observer's tags, such as `tag.TENSOR`, and
the classes below, for structure that a tag cannot hold. The empty set, `UNKNOWN`, means that nothing is known.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.analysis.scopes import Access, Scope


@dataclass(frozen=True)
class Instance:
    """The value is an instance of `cls`, a class of the project."""

    cls: Scope


@dataclass(frozen=True)
class Items:
    """The value is a tuple, whose items have these kinds in turn."""

    kinds: tuple["Kind", ...]


@dataclass(frozen=True)
class Elements:
    """The value is a collection, and iterating over it gives values of this kind."""

    kind: "Kind"


@dataclass(frozen=True)
class Entries:
    """The value is a dictionary, whose values have this kind."""

    kind: "Kind"


@dataclass(frozen=True)
class Foreign:
    """The value belongs to a library that has nothing to do with PyTorch, so nothing got from it is a tensor."""


Kind = frozenset[str | Instance | Items | Elements | Entries | Foreign]

UNKNOWN: frozenset[str] = frozenset()
PLAIN = frozenset({tag.TENSOR, tag.PLAIN})
VARIABLE = frozenset({tag.TENSOR, tag.VARIABLE})
MODULE = frozenset({tag.MODULE})
NUMPY = frozenset({tag.NUMPY})
INT = frozenset({tag.INT})
FLOAT = frozenset({tag.FLOAT})
TEXT = frozenset({tag.TEXT})
NONE = frozenset({tag.NONE})
OTHER = frozenset({tag.OTHER})
SIZES = frozenset({tag.SEQUENCE, tag.SIZES})
FOREIGN: Kind = frozenset({tag.OTHER, Foreign()})

_PLURALS = {
    **{tag.TENSOR: tag.TENSORS, tag.VARIABLE: tag.VARIABLES, tag.MODULE: tag.MODULES},
    **{tag.INT: tag.NUMBERS, tag.EMPTY: tag.EMPTY},
}
# These hold for one expression, and not for the value wherever it goes.
_SITE_TAGS = (tag.RANK, tag.IS_OPERAND, tag.VIEWS_OPERAND, tag.OWN_MEMORY, tag.CHANGES_INPUT, tag.RETURNS_INPUT)
_FOREIGN_LIBRARIES = frozenset("argparse datetime json logging os pathlib re subprocess sys time pandas PIL".split())


def tags_of(kind: Kind) -> Tags:
    return frozenset(part for part in kind if isinstance(part, str))


def structure_of(kind: Kind) -> Kind:
    """Return the members of `kind` that are not tags."""
    return kind - tags_of(kind)


def without_site_tags(kind: Kind) -> Kind:
    """Return what still holds of a value once it has moved on from the expression where it was seen."""
    return frozenset(part for part in kind if not (isinstance(part, str) and part.startswith(_SITE_TAGS)))


def either(options: Iterable[Kind]) -> Kind:
    """Return the kind of a value that is one of `options`.

    An unknown option may be a tensor, so it makes the result unknown unless another option is known to hold tensors or
    modules.
    """
    options = list(options)
    found: Kind = frozenset().union(*options)
    is_ours = not found.isdisjoint({tag.TENSOR, tag.TENSORS, tag.MODULE, tag.MODULES})
    return found if is_ours or all(options) else UNKNOWN


def plain_if_optional(kind: Kind) -> Kind:
    """Treat a variable that may be None as a plain tensor, since reading it with `[...]` would fail on None."""
    return (kind - VARIABLE) | PLAIN if tag.VARIABLE in kind and tag.NONE in kind else kind


def from_library(dotted: str) -> Kind:
    """Return the kind of what a function or class from outside the project and outside PyTorch gives."""
    library = dotted.split(".")[0]
    if library in _FOREIGN_LIBRARIES:
        return FOREIGN
    return {"numpy": NUMPY, "cv2": NUMPY, "einops": PLAIN, "math": FLOAT}.get(library, UNKNOWN)


def sequence_of(element: Kind) -> Kind:
    plurals = {_PLURALS[part] for part in tags_of(element) if part in _PLURALS}
    return frozenset({tag.SEQUENCE, *plurals, Elements(without_site_tags(element))})


def tuple_of(kinds: Iterable[Kind]) -> Kind:
    items = Items(tuple(map(without_site_tags, kinds)))
    return tags_of(sequence_of(frozenset().union(*items.kinds))) | {items}


def dictionary_of(value: Kind) -> Kind:
    return frozenset({tag.OTHER, Entries(without_site_tags(value))})


def entries_of(container: Kind) -> Kind:
    """Return the kind of a dictionary's values."""
    return either(part.kind for part in container if isinstance(part, Entries))


def element_of(container: Kind, access: Access = "each") -> Kind:
    """Return the kind of what iterating over `container`, or unpacking it, gives at `access`."""
    if access == "rest":
        return sequence_of(element_of(container)) | {tag.LIST}
    options: list[Kind] = []
    for part in container:
        if isinstance(part, Elements):
            options.append(part.kind)
        elif isinstance(part, Items) and access == "each":
            options += part.kinds
        elif isinstance(part, Items) and isinstance(access, int) and -len(part.kinds) <= access < len(part.kinds):
            options.append(part.kinds[access])
        elif isinstance(part, Entries):
            return UNKNOWN
    if tag.TENSOR in container:
        options.append(PLAIN | (container & {tag.NUMPY}))
    if found := either(options):
        return found
    if tag.VARIABLES in container and access == "each":
        return VARIABLE
    if tag.TENSORS in container:
        return PLAIN
    if container & {tag.MODULE, tag.MODULES}:
        return MODULE
    if tag.SIZES in container:
        return INT
    return container & (NUMPY | TEXT) or (FOREIGN if container >= FOREIGN else UNKNOWN)


def arithmetic(left: Kind, right: Kind, divides: bool = False) -> Kind:
    """Return the kind of the result of an arithmetic operator, which `divides` if it is `/`."""
    if tag.TENSOR in left | right:
        is_tensor = any(tag.TENSOR in side and tag.NUMPY not in side for side in (left, right))
        return PLAIN | (left & right & {tag.BOOLEAN}) | (UNKNOWN if is_tensor else NUMPY)
    if tag.SEQUENCE in left and right == INT:  # As in `[state] * layers`.
        return left & {tag.SEQUENCE, tag.LIST, tag.TENSORS}
    if sequences := (left | right) & {tag.SEQUENCE, tag.TEXT, tag.NUMPY}:
        return sequences | ((left | right) & {tag.LIST})
    if left >= FOREIGN:
        return FOREIGN
    if not left & (INT | FLOAT) or not right & (INT | FLOAT):
        return UNKNOWN
    return FLOAT if divides or tag.FLOAT in left | right else INT
