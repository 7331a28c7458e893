"""The types that cross the process boundary."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from maxagent.migration import MigratedModel

Block = Literal["llama2", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma"]

_MOST_NAMES = 6


@dataclass(frozen=True)
class Decoder:
    """A model as MaxText describes it. Each field is the setting of that name."""

    decoder_block: Block
    vocab_size: int
    base_emb_dim: int
    base_num_decoder_layers: int
    base_num_query_heads: int
    base_num_kv_heads: int
    head_dim: int
    attention_bias: bool
    use_qk_norm: bool
    base_mlp_dim: int
    mlp_activations: list[str]
    num_experts: int
    num_experts_per_tok: int
    normalization_layer_epsilon: float
    rope_type: Literal["default", "llama3.1"]
    rope_max_timescale: int
    rope_linear_scaling_factor: float
    logits_via_embedding: bool
    normalize_embedding_logits: bool
    max_target_length: int


@dataclass(frozen=True)
class Misfit:
    """A `part` of a model, such as a parameter, a module or a field of its configuration, that cannot go to MaxText."""

    part: str
    reason: str

    @classmethod
    def of(cls, paths: Iterable[str], reason: str) -> "Misfit":
        """One misfit for several parameters or modules, with a star for the number of a layer."""
        names = list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", path) for path in paths))
        rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        return cls(", ".join(names[:_MOST_NAMES]) + rest, reason)


@dataclass(frozen=True)
class ConvertRequest:
    """Load `weights` into the class `class_name` of `module`, and write the checkpoint and the logits into `folder`."""

    root: Path
    package: str | None
    module: str
    class_name: str
    weights: Path
    folder: Path


@dataclass(frozen=True)
class ExamineRequest:
    """Look at the largest of the models that a migration's examples build."""

    migration: MigratedModel


@dataclass(frozen=True)
class Conversion:
    """The `decoder` that the class `model` became, or else its `misfits`. `notes` say how training will differ."""

    model: str
    decoder: Decoder | None = None
    misfits: list[Misfit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Refusal:
    """The input is bad. `message` names the cause and the fix."""

    message: str


@dataclass(frozen=True)
class CheckRequest:
    """Run the check in `folder` with the `python` of MaxText's environment."""

    python: Path
    folder: Path


@dataclass(frozen=True)
class LogitCheck:
    """The largest `difference` between MaxText's logits and the migrated model's. It is None if some are not finite."""

    maxtext_version: str
    tokens: int
    difference: float | None
    largest_logit: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.difference is not None and self.difference <= self.tolerance
