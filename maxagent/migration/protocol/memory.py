"""What the child of `maxagent plan` is asked, and what it finds without building the model."""

from dataclasses import dataclass
from pathlib import Path

from maxagent.migration.protocol.axes import MeshSizes


@dataclass(frozen=True)
class SurveyRequest:
    """Size up a model of the migration in `root`, on each of the `meshes`.

    The model is that of transformers' `config_file`, on `sequence` tokens, or else of the example with this `number`.
    """

    root: Path
    package: str | None
    examples: str
    support: str  # What the examples need of the support library.
    number: int
    config_file: Path | None
    sequence: int
    dtype: str | None
    lora_rank: int
    meshes: list[MeshSizes]


@dataclass(frozen=True)
class Footprint:
    """The bytes on one device of a mesh. Activations are for one sample of the batch."""

    parameters: int
    trainable: int  # Those of the parameters that are not frozen.
    adapters: int
    buffers: int
    gathered: int  # The largest weight, as a device holds it while it multiplies by it.
    forward_activations: float  # The results, and the largest operation's operands and results.
    saved_activations: float  # What the backward pass needs of the forward pass.


@dataclass(frozen=True)
class Survey:
    """A model's sizes, with a footprint for each mesh of the request. `batch` is that of the traced call."""

    model: str
    parameter_count: int
    dtype: str
    batch: int
    footprints: list[Footprint]
    notes: list[str]


@dataclass(frozen=True)
class SurveyRefused:
    """Why the model could not be sized up, for the user."""

    message: str
