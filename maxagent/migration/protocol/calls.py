"""The request and the reply of each entry in `maxagent.migration.entries`."""

from dataclasses import dataclass, field
from pathlib import Path

from maxagent.migration.protocol.axes import MeshSizes
from maxagent.migration.protocol.cases import Case
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.found_examples import FoundExample
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.protocol.stages import FatalStages


@dataclass(frozen=True)
class InferExamplesRequest:
    """Search the files at `paths` for ways to build and call their modules."""

    root: Path
    package: str | None  # The name under which `root` itself is imported, if it is a package.
    paths: list[str]
    clue_paths: list[str]  # All the project's files, any of which may show how its models are used.
    # A second search is only for the classes that take a model, and gives them those of the first search's examples.
    found: list[FoundExample] = field(default_factory=list)
    unreached: list[tuple[str, str]] = field(default_factory=list)  # Files and classes.


@dataclass(frozen=True)
class RecordCallsRequest:
    """Run the user's command in `root`, a copy of the source, and write down the models that it calls."""

    root: Path
    package: str | None
    words: list[str]
    variables: dict[str, str]  # Those that the command line sets before its first word.
    python: Path  # The interpreter that the word "python" is to mean.
    included: list[str]  # The libraries whose models count as the project's.


@dataclass(frozen=True)
class ExcerptRequest:
    """Run the examples, and cut out of the installed `packages` what they reach."""

    root: Path
    package: str | None
    sources: dict[str, str]  # The project's files by path, with the examples among them.
    examples: str | None
    packages: list[str]
    fatal: FatalStages


@dataclass(frozen=True)
class ExcerptReply:
    """The excerpts of the libraries, or else a `problem`."""

    sources: dict[str, str] = field(default_factory=dict)  # By their paths in `OUT`.
    origins: dict[str, str] = field(default_factory=dict)  # Those paths, by the installed file.
    relinked: dict[str, str] = field(default_factory=dict)  # The project's files that now import an excerpt.
    unreached: list[str] = field(default_factory=list)  # What the project imports, and no example reaches.
    problem: str | None = None


@dataclass(frozen=True)
class Focus:
    """The submodules to record on their own, in place of the examples that failed as a whole or are functions."""

    paths: dict[int, list[str]]  # By example.
    unbuilt: list[int]  # The examples that JAX could not even build.
    sound: list[int]  # Those of functions that verified, of whose modules the outermost are enough.


@dataclass(frozen=True)
class RecordRequest:
    """Run the examples under PyTorch."""

    root: Path
    package: str | None
    examples: str  # The source of the examples file.
    focus: Focus | None
    library_files: dict[str, str]  # Installed files to observe too, each with the path of its excerpt in `OUT`.
    fatal: FatalStages


@dataclass(frozen=True)
class RecordReply:
    """The recorded cases, or else the `error` that ended the examples file."""

    skipped: dict[str, RaisedError]  # The first top-level statement that failed in each file.
    cases: list[Case] = field(default_factory=list)
    observations: dict[str, FileObservations] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)  # Outside the project, those whose layers the examples built.
    error: RaisedError | None = None


@dataclass(frozen=True)
class ReplayRequest:
    """Put the migrated code in `root` through the trials of `cases`."""

    root: Path
    package: str | None
    examples: str  # The source of the migrated examples file.
    cases: list[Case]
    recorded: Path  # The folder with the cases' weights and inputs.
    lenient: list[str]  # The files that did not import cleanly under PyTorch, and so need not under JAX.
    fatal: FatalStages  # Statements of the examples file.
    mesh: MeshSizes | None = None  # That of simulated devices over which to shard each model.


@dataclass(frozen=True)
class TrainOriginalRequest:
    """Run a training script under PyTorch, in `root`, a copy of the source."""

    root: Path
    arguments: list[str]  # The command's words after `python`.


@dataclass(frozen=True)
class TrainMigratedRequest:
    """Run a migrated training script from PyTorch's initial weights, until it has `loss_count` losses."""

    root: Path
    arguments: list[str]
    initial_weights: Path  # A folder with one file for each of the `signatures`.
    signatures: list[str]
    loss_count: int


@dataclass(frozen=True)
class TrainingReply:
    """What a training script did. Only PyTorch's side has `signatures` and `observations`."""

    losses: list[float]  # One for each backward pass.
    error: RaisedError | None  # What ended the script.
    signatures: list[str] = field(default_factory=list)  # Each model's class, with its weights' names and shapes.
    observations: dict[str, FileObservations] = field(default_factory=dict)


def initial_weights_file(model_number: int) -> str:
    """Where in its scratch folder PyTorch's training child leaves a model's weights before the first step."""
    return f"initial-{model_number}.npz"


def final_weights_file(model_number: int) -> str:
    """Where in its scratch folder each training child leaves a model's parameters after the last step."""
    return f"final-{model_number}.npz"


@dataclass(frozen=True)
class ConvertCheckpointRequest:
    """Join the files `shards` into the safetensors file `out`."""

    shards: list[Path]
    index: dict[str, Path]  # The shard that holds each key, if the checkpoint has an index.
    out: Path


@dataclass(frozen=True)
class ConvertCheckpointReply:
    """What the converted file holds, as `WeightsResult` describes it, or else why the checkpoint was refused."""

    tensors: int = 0
    parameters: int = 0
    dtypes: list[str] = field(default_factory=list)
    unwrapped: list[str] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    tied: list[list[str]] = field(default_factory=list)
    refusal: RaisedError | None = None
