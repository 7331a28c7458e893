"""Lowered MLIR as plain data, so that the interpreter needs nothing of FlyDSL's. Types and attributes stay text."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

GLOBAL, LDS, PRIVATE = 1, 3, 5  # These are LLVM's address spaces.
_LDS_ALIGNMENT = 16

_FLOATS = {
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_INTEGERS = {
    "i1": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "index": "int64",
    # These two are only moved, so they are held as plain bytes.
    "i96": "V12",
    "i128": "V16",
}
_VECTOR = re.compile(r"vector<(?P<length>\d+) ?x ?(?P<element>\D.*)>")
_ARRAY = re.compile(r"!?(?:llvm\.)?array<(?P<length>\d+) x (?P<element>.+)>")


class Unsupported(Exception):
    """The interpreter does not know what the hardware does here. The message names the construct."""


@dataclass(frozen=True)
class Type:
    """A scalar or a vector. Integers are held signed, and pointers as 64-bit addresses."""

    dtype: np.dtype
    width: int = 1
    is_float: bool = False

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * self.width


@functools.cache
def parse_type(text: str) -> Type:
    """Read a type that is not a struct. Raises `Unsupported` for one that we do not know."""
    if shaped := _VECTOR.fullmatch(text) or _ARRAY.fullmatch(text):
        element = parse_type(shaped["element"])
        return Type(element.dtype, int(shaped["length"]) * element.width, element.is_float)
    if re.fullmatch(r"(!llvm\.)?ptr(<\d>)?", text):
        return Type(np.dtype(np.int64))
    if text in _FLOATS:
        return Type(np.dtype(_FLOATS[text]), is_float=True)
    if text in _INTEGERS:
        return Type(np.dtype(_INTEGERS[text]))
    raise Unsupported(f"the type {text}")


def fields_of(text: str) -> list[str] | None:
    """The types in a struct, or None if `text` is not one."""
    if not (struct := re.fullmatch(r"(?:!llvm\.)?struct<(?:packed )?\((.*)\)>", text)):
        return None
    fields, depth = [""], 0
    for character in struct[1]:
        if character == "<":
            depth += 1
        elif character == ">":
            depth -= 1
        if character == "," and not depth:
            fields.append("")
        else:
            fields[-1] += character
    return [field.strip() for field in fields if field]


def address_space(text: str) -> int:
    """The address space of a pointer type. A generic pointer is taken to point to global memory."""
    space = re.search(r"<(\d)>", text)
    return int(space[1]) if space and int(space[1]) in (LDS, PRIVATE) else GLOBAL


@functools.cache
def integers_in(attribute: str) -> tuple[int, ...]:
    """The integers and booleans in an attribute's text. The widths in the names of types are not among them."""
    plain = attribute.replace("true", "1").replace("false", "0")
    return tuple(map(int, re.findall(r"(?<![\w])-?\d+", plain)))


@functools.cache
def constant(attribute: str, type_text: str) -> np.ndarray:
    """The value of a constant, with one row. MLIR prints floats so that they read back exactly, some as their bits."""
    value_type, literal = parse_type(type_text), attribute.rsplit(" : ", 1)[0]
    if raw := re.fullmatch(r'dense<"0x([0-9A-F]+)">', literal):
        values = np.frombuffer(bytes.fromhex(raw[1]), value_type.dtype)
    else:
        words = re.findall(r"[^\s,\[\]<>]+", literal.removeprefix("dense"))
        values = np.concatenate([_scalar(word, value_type) for word in words])
    return np.broadcast_to(values, (1, value_type.width))


def _scalar(word: str, value_type: Type) -> np.ndarray:
    if value_type.is_float and not word.startswith("0x"):
        return np.array([float(word)]).astype(value_type.dtype)
    number = int({"true": "1", "false": "0"}.get(word, word), 0)
    size = value_type.dtype.itemsize
    return np.frombuffer((number % 256**size).to_bytes(size, "little"), value_type.dtype)


@dataclass(frozen=True, eq=False)
class Operation:
    """An MLIR operation. Its operands and results are the numbers of values. `line` is in the kernel's file, or 0."""

    name: str
    operands: tuple[int, ...]
    operand_types: tuple[str, ...]
    results: tuple[int, ...]
    result_types: tuple[str, ...]
    attributes: dict[str, str]
    regions: tuple["Block", ...]
    line: int

    @functools.cached_property
    def type(self) -> Type:
        """The type of its first result."""
        return parse_type(self.result_types[0])

    def integer(self, name: str) -> int:
        """The first integer in an attribute, or 0 if the attribute is absent."""
        return next(iter(self.integers(name)), 0)

    def integers(self, name: str) -> tuple[int, ...]:
        return integers_in(self.attributes.get(name, ""))

    def word(self, name: str) -> str:
        """The last word of an attribute, which is an enumeration's case or a symbol's name."""
        return re.findall(r"[\w.$]+", self.attributes[name])[-1]

    def walk(self) -> Iterator["Operation"]:
        """This operation, and then all that are nested in it."""
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a function, a branch or a loop."""

    arguments: tuple[int, ...]
    argument_types: tuple[str, ...]
    operations: tuple[Operation, ...]

    def walk(self) -> Iterator[Operation]:
        """All of its operations in order, at any depth."""
        for operation in self.operations:
            yield from operation.walk()


@dataclass(frozen=True)
class Module:
    """One launcher, with the kernels that it launches. `lds` has each array's bytes; dynamic LDS has 0."""

    host: Block
    kernels: dict[str, Block]
    lds: dict[str, int]

    def walk(self) -> Iterator[Operation]:
        for block in (self.host, *self.kernels.values()):
            yield from block.walk()

    def lds_layout(self, kernel: str) -> tuple[dict[str, int], int]:
        """Where each array that `kernel` uses starts, and their bytes together. Dynamic LDS comes last."""
        used = {op.word("global_name") for op in self.kernels[kernel].walk() if op.name == "llvm.mlir.addressof"}
        starts, end = {}, 0
        for name in sorted(used & self.lds.keys(), key=lambda name: (not self.lds[name], name)):
            starts[name] = end
            end += _LDS_ALIGNMENT * math.ceil(self.lds[name] / _LDS_ALIGNMENT)
        return starts, end
