"""What running the original showed about each expression. The observer writes these tags and the rules read them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

# First line, first column, last line, last column. Columns count characters.
Position = tuple[int, int, int, int]
Tags = frozenset[str]

TENSOR = "tensor"
VARIABLE = "variable"  # A parameter or buffer, which becomes an `nnx.Variable`.
PLAIN = "plain"  # Any other tensor.
BOOLEAN = "boolean"  # A tensor of bools.
BYTES = "bytes"  # A tensor of uint8, which old code uses as a mask.
INTEGRAL = "integral"
FLOATING = "floating"
EMPTY = "empty"  # A tensor of shape (0,), or a sequence that holds one.
OUT_OF_ORDER = "out-of-order"  # A tensor that is not contiguous.
RANK = "rank="
ELEMENT_TYPE = "dtype="  # PyTorch's name for it, such as "dtype=bfloat16".
COUNTS = "counts"  # A tensor of int64 that is more than a mask or a sign.
PAST_32_BITS = "past-32-bits"  # An integer, or a tensor or sequence of them, that int32 cannot hold.

MODULE = "module"
IN_PLACE_LAYER = "in-place-layer"  # One of PyTorch's, with `inplace=True`.
FIRST_LAYER_IN_PLACE = "first-layer-in-place"  # A Sequential that overwrites its input.
PROJECT_MODULE_CLASS = "project-module-class"
TORCH_NAME = "torch="  # A class or function of PyTorch's, such as "torch=nn.Conv2d".
PROJECT_FUNCTION = "function="
RUNS = "runs="  # What calling it runs, such as "runs=models.layers:Block.forward".

NONE = "none"
INT = "int"
FLOAT = "float"
TEXT = "text"
SEQUENCE = "sequence"
SIZES = "sizes"  # A tensor's shape.
LIST = "list"
NUMBERS = "numbers"  # A sequence of nothing but numbers.
TENSORS = "tensors"  # A sequence that holds tensors.
VARIABLES = "variables"
MODULES = "modules"
NUMPY = "numpy"
NUMPY_SCALAR = "numpy-scalar"
DTYPE = "dtype"
DEVICE = "device"
OTHER = "other"

# On a call whose first argument is a name.
CHANGES_INPUT = "changes-input"
RETURNS_INPUT = "returns-input"

# On a call or subscript that gave tensors. An operand is `RECEIVER`, an argument's position or its keyword.
IS_OPERAND = "is="
VIEWS_OPERAND = "views="
OWN_MEMORY = "own-memory"
RECEIVER = "self"


def tag_values(tags: Tags, prefix: str) -> set[str]:
    """What follows `prefix` in each of the tags that carry a value, such as `RANK`."""
    return {tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)}


def _as_pairs(tags: dict[Position, Tags]) -> list[tuple[Position, list[str]]]:
    return [(position, sorted(seen)) for position, seen in tags.items()]


def _from_pairs(pairs: Any) -> dict[Any, Any]:
    return {tuple(position): seen for position, seen in pairs}


# A key in JSON must be text, so this mapping crosses the process boundary as a list of pairs.
TagsByPosition = Annotated[dict[Position, Tags], PlainSerializer(_as_pairs), BeforeValidator(_from_pairs)]


@dataclass
class FileObservations:
    """What running the examples showed about one file."""

    tags: TagsByPosition = field(default_factory=dict)  # Of every value that each expression had.
    unrun_lines: list[int] = field(default_factory=list)  # The first line of each statement that never ran.

    def joined_with(self, other: "FileObservations") -> "FileObservations":
        """What this run and another of the same file showed together."""
        tags = dict(other.tags)
        for position, seen in self.tags.items():
            tags[position] = seen | tags.get(position, seen)
        return FileObservations(tags, sorted(set(self.unrun_lines) & set(other.unrun_lines)))
