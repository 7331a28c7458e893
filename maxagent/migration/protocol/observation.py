"""What running the original showed about each expression. The observer writes these tags and the rules read them."""

from dataclasses import dataclass, field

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
RUNS = "runs="  # What calling it runs, such as "runs=Block.forward".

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
    return {tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)}


@dataclass
class FileObservations:
    """`unrun_lines` are the first lines of statements that no example ran."""

    tags: dict[Position, Tags] = field(default_factory=dict)
    unrun_lines: list[int] = field(default_factory=list)
