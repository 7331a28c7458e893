"""What was recorded under PyTorch, and how its replay under JAX went.

A case is one module or function with its arguments, and a trial is one call of it. Arrays lie in files beside these.
The files under `GIVEN_FOLDER` are all that the JAX child may read, so it never sees what PyTorch computed.
"""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.protocol.slow_lines import SlowLine

EXAMPLES_FILE = "maxagent_examples.py"
GIVEN_FOLDER = "given"
RESULTS_FOLDER = "results"

ClassKey = tuple[str, str]  # A class's file and its name.
Route = list[int | str]  # From `[function, args, kwargs]` to a value; see `parity_kit/routes.py`.
# The first trial again: in bfloat16 on both sides, and in JAX at a TPU's simulated matmul precision.
PrecisionRun = Literal["bfloat16", "drift"]


class FloatSafeModel(BaseModel):
    """A record whose infinities and NaNs survive JSON."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class WeightStatistics(FloatSafeModel):
    """A summary of one freshly initialised weight, from which a wrong initialiser can be told."""

    size: int
    mean: float
    deviation: float


class WeightRecipe(NamedTuple):
    """How a large weight was drawn, so that the parity tests can draw it again and need not store it."""

    seed: int
    shape: list[int]
    mean: float
    deviation: float


class ExpectedResult(FloatSafeModel):
    """One array that PyTorch computed, and how far it moved in reruns whose numbers were off by a rounding."""

    label: ResultLabel
    dtype: str | None = None  # None for what was no tensor, such as a Python number.
    largest_noise: float  # The most that any one element moved.
    total_noise: float  # The norm of all the movements.

    @property
    def name(self) -> str:
        return self.label.name


class ActualResult(FloatSafeModel):
    """One array that JAX computed. Its dtype is noted here, since NumPy's files cannot hold them all."""

    label: ResultLabel
    dtype: str


class Trial(FloatSafeModel):
    """One call of a case's module. The trials run in order on one model, so state carries over as it would in use.

    Those that take gradients or try an edge case leave the model as they found it.
    """

    index: int = 0
    description: str  # It begins a message, as in "in train mode".
    training: bool = False
    gradients: bool = False
    is_edge: bool = False
    dtypes: list[str] = []  # Those in which JAX gets the inputs.
    shapes: list[list[int]] = []  # Those of the inputs.
    epsilon: float = 0.0  # That of the narrowest float dtype in the call.
    attributes: list[str] = []  # The paths of those that the call changes.
    # The weight of each output and attribute in the loss, by its name. None marks a container's other entries.
    cotangents: dict[str, float | None] = {}
    expected: list[ExpectedResult] = []


class Construction(FloatSafeModel):
    """How a submodule was built, so that JAX can build it although it cannot build its parent."""

    argument_tree: Any = None  # The constructor's arguments, if `trees.encode` could write them all down.
    dtypes: list[str] = []  # Those of the arrays among them.
    statistics: dict[str, WeightStatistics] = {}  # Of its weights, before its parents initialised them again.


class FunctionPlan(FloatSafeModel):
    """What the call of an example's function holds, under the names that messages use.

    Each side wraps the function in a module, whose parts are the `modules`, and which then goes through the trials.
    """

    file: str  # The project's file that defines the function, or else the examples file.
    modules: dict[str, list[Route]] = {}  # One module may be reached in several ways.
    objects: dict[str, Route] = {}  # The project's other objects, whose attributes are compared.
    captured: list[Route] = []  # The tensors in a closure or a `partial`. They are inputs like the arguments.
    paths: dict[str, Route] = {}  # The arguments that may name a file.
    streams: dict[str, Route] = {}  # Those that are files in memory.
    changed: dict[str, Route] = {}  # The tensors and containers among them that the call changes.
    only_returns: bool = False  # It uses no file, and all that it leaves is in a plain result.


class Case(FloatSafeModel):
    """One module or function of one example, with the trials that PyTorch put it through."""

    number: int
    example: int  # Its place among those that `examples()` yields.
    path: str  # That of the submodule within the example's model, or "" for the whole.
    name: str  # That of its class, or of a function, as in "GPT.generate".
    # By the path of each part, its class and then its bases, as far as they are the project's.
    classes: dict[str, list[ClassKey]]
    error: str | None = None  # Why PyTorch could not run it.
    is_lost: bool = False  # The `error` is no exception: it crashed, hung or ran out of memory.
    function: FunctionPlan | None = None
    held_at: Route | None = None  # For a part of a function's call: where the first name in its `path` leads.
    incomparable: str | None = None  # Why a function that runs gives nothing that JAX could be held to.
    lines: dict[str, list[int]] = {}  # By file, the statements that built its modules or ran in its trials.
    construction: Construction | None = None  # For a part of a model that JAX could not build.
    argument_tree: Any = None  # The call's arguments, from `trees.encode`.
    trials: list[Trial] = []
    fresh_statistics: dict[str, WeightStatistics] = {}
    call_sites: dict[str, str] = {}  # Every submodule that was called, with the line if it is in the project.
    seeded_weights: dict[str, WeightRecipe] = {}
    draws_in_eval: bool = False
    changes_inputs: bool = False
    notes: list[str] = []
    precision_runs: list[PrecisionRun] = []  # Those that JAX is to make.

    @property
    def defining_files(self) -> set[str]:
        """The project's files that define its function and its modules' classes."""
        of_classes = {file for lineage in self.classes.values() for file, _ in lineage}
        return of_classes | {self.function.file} if self.function else of_classes

    @property
    def files(self) -> set[str]:
        """The project's files that it is known to run."""
        return self.defining_files | self.lines.keys()

    @property
    def where_lost(self) -> str:
        """A phrase for what befell a case that `is_lost`."""
        return f"example {self.example + 1}, where PyTorch {self.error}"

    @property
    def stage(self) -> str:
        """What the JAX child announces while it replays the trials."""
        return f"case {self.number}"

    @property
    def precision_stage(self) -> str:
        """What the JAX child announces while it makes the precision runs."""
        return f"case {self.number} in bfloat16"

    @property
    def axes_stage(self) -> str:
        """What the JAX child announces while it infers the logical axes."""
        return f"case {self.number}, its axes"

    @property
    def axes_file(self) -> str:
        return f"{self.number}-axes.json"

    @property
    def weights_file(self) -> str:
        return f"{GIVEN_FOLDER}/{self.number}-weights.npz"

    @property
    def construction_file(self) -> str:
        return f"{GIVEN_FOLDER}/{self.number}-construction.npz"

    @property
    def given_files_file(self) -> str:
        """It holds the files that a function's arguments name, as they were before the call."""
        return f"{GIVEN_FOLDER}/{self.number}-files.npz"

    @property
    def replay_file(self) -> str:
        return f"{self.number}.json"

    def inputs_file(self, trial: Trial) -> str:
        return f"{GIVEN_FOLDER}/{self.number}-{trial.index}.npz"

    def results_file(self, trial: Trial) -> str:
        return f"{RESULTS_FOLDER}/{self.number}-{trial.index}.npz"


class CaseReplay(FloatSafeModel):
    """How a case went under JAX. The child writes it to the case's `replay_file`, where it outlasts a later crash."""

    finished: dict[int, list[ActualResult]] = {}  # By the trial's index.
    trial: int | None = None  # The last one that was begun. None if the model was never built.
    error: RaisedError | None = None  # What ended the replay.
    weights_error: str | None = None  # Why PyTorch's weights do not fit the model.
    jit_error: str | None = None  # Why it runs only eagerly.
    gradient_error: str | None = None  # Why JAX cannot differentiate it.
    incomparable: str | None = None  # Why a function could not be compared, through no fault of its migration.
    slow_lines: list[SlowLine] = []
    fresh_statistics: dict[str, WeightStatistics] = {}
    streams_differ: bool = True  # No two of its layers start from the same random key.
    skipped: dict[str, RaisedError] = {}  # The first top-level statement that failed in each file.
    share: float | None = None  # On a mesh: what the fullest device holds of the parameters, over an even share.
