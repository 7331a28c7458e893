"""The labels by which an array that PyTorch computed is paired with the one that JAX computed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

# "bytes" is a file of unknown format, and "draw" the probabilities with which a function drew a category.
ResultKind = Literal["output", "bytes", "draw", "attribute", "buffer", "submodule", "gradient"]
Value = TypeVar("Value")


@dataclass(frozen=True, order=True)
class ResultLabel:
    """Says which result of a call an array is. Labels are ordered, since JAX sorts the keys of a dictionary.

    Only a sample of a submodule's output is kept, so its label also holds the submodule's path and the whole shape.
    """

    text: str  # As messages show it, such as "output[0]" or "attribute decoder.loss".
    kind: ResultKind
    submodule: str = ""
    shape: tuple[int, ...] = ()

    @classmethod
    def of_buffer(cls, path: str) -> "ResultLabel":
        return cls(f"buffer {path}", "buffer")

    @classmethod
    def of_parameter_gradient(cls, path: str) -> "ResultLabel":
        return cls(f"gradient of {path}", "gradient")

    @classmethod
    def of_input_gradient(cls, index: int) -> "ResultLabel":
        return cls(f"gradient of input {index}", "gradient")

    @property
    def name(self) -> str:
        """The key under which the array is saved."""
        return f"{self.text} {self.shape}" if self.kind == "submodule" else self.text

    @property
    def is_product(self) -> bool:
        """Whether the call returned it or wrote it, so that both sides must have it."""
        return self.kind in ("output", "bytes")

    def is_entry_beside(self, other: "ResultLabel") -> bool:
        """Whether this is an entry of the list or dictionary that `other` is, or is an entry of."""
        container, bracket, _ = self.text.partition("[")
        return bool(bracket) and container == other.text.partition("[")[0]


def by_name(values: Mapping[ResultLabel, Value]) -> dict[str, Value]:
    """The same mapping with text for keys, as files need."""
    return {label.name: value for label, value in values.items()}


def names_in_pytorch(labels: Collection[ResultLabel], recorded: Collection[str]) -> dict[ResultLabel, str]:
    """For each of JAX's `labels`, the name under which PyTorch's side `recorded` that result, if it did.

    A cache's keys may hold a device or a dtype, which the frameworks write differently. The entries that are left over
    in a container are therefore paired in the order of their names.
    """
    names = {label: label.name for label in labels if label.name in recorded}
    left_over = [ResultLabel(name, "attribute") for name in sorted(recorded) if name not in names.values()]
    for label in sorted(labels):
        is_unpaired_attribute = label.kind == "attribute" and label not in names
        if is_unpaired_attribute and (twin := next(filter(label.is_entry_beside, left_over), None)):
            left_over.remove(twin)
            names[label] = twin.name
    return names
