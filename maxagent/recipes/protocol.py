"""What crosses the boundary to the child that tries a model."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProbeRequest:
    """Each of `builders` is the source of a file whose `build_model()` gives one example's model."""

    root: Path
    package: str | None
    builders: list[str]


@dataclass(frozen=True)
class CausalModel:
    """How to use the model of builder number `index`.

    `arguments` is the code of its arguments for `tokens`, and `logits` the code that takes them from its `output`.
    `pretrained_module` is where its class is, if that has `from_pretrained`. `head` is its output layer's path.
    `builds_abstractly` is whether it can be built under `nnx.eval_shape` and then loaded.
    """

    index: int
    name: str
    arguments: str
    logits: str
    head: str | None
    pretrained_module: str | None
    has_cache: bool
    builds_abstractly: bool


@dataclass(frozen=True)
class NoCausalModel:
    """Why each builder's model cannot be used."""

    reasons: list[str]


@dataclass(frozen=True)
class OldSupport:
    """The folder's `nnx_support` lacks what the scripts call."""

    missing: list[str]
