"""The two kinds of row that the tables hold, and what a row's condition may ask about a call."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags


@dataclass(frozen=True)
class CallFacts:
    """What a row's condition may ask about a call. Arguments go by the names in the row's signature."""

    tags: Mapping[str, Tags]  # By parameter name. A parameter that the call leaves out has no entry.
    code: Mapping[str, str]  # Each argument as the source writes it.
    result: Tags  # What was observed of the result, which is nothing if the call never ran.
    stores_no_zeros: bool  # The project's sparse tensors all come from dense ones, so their entries are the nonzeros.
    # These three take a parameter's name, and answer for every caller and not only for the examples.
    is_always_floating: Callable[[str], bool]
    has_axes: Callable[[str], bool]
    may_hold_integers: Callable[[str], bool]

    def has_tag(self, parameter: str, *wanted: str) -> bool:
        """Return whether the argument has any of these tags."""
        return not self.tags.get(parameter, frozenset()).isdisjoint(wanted)

    def is_number(self, parameter: str) -> bool:
        return self.has_tag(parameter, tag.INT, tag.FLOAT) and not self.has_tag(parameter, tag.TENSOR)

    def was_observed(self, parameter: str) -> bool:
        """Return whether an example reached this tensor, so that its tags are more than inferred."""
        return bool(tag.tag_values(self.tags.get(parameter, frozenset()), tag.RANK))

    def holds_floats(self, parameter: str) -> bool:
        """Return whether it holds floats: by the source, or by the examples where those can be relied on."""
        was_floating = self.has_tag(parameter, tag.FLOATING) and not self.may_hold_integers(parameter)
        return was_floating or self.is_always_floating(parameter)

    def literal(self, parameter: str) -> object:
        """Return the argument's value if it is written as a literal, or else `...`."""
        try:
            return ast.literal_eval(self.code.get(parameter, "..."))
        except (ValueError, SyntaxError):
            return ...

    def is_comparison(self, parameter: str) -> bool:
        """Return whether the argument is written as a comparison, and so holds bools for every caller."""
        return isinstance(ast.parse(f"({self.code[parameter]})", mode="eval").body, ast.Compare)


Condition = Callable[[CallFacts], bool]


@dataclass(frozen=True)
class Rule:
    """A row that rewrites calls which fit `signature` as `template`.

    `names` holds short names such as `F.relu`, separated by spaces. A bare `cos` stands for both `torch.cos` and
    `Tensor.cos`. An in-place form such as `cos_` uses the same rows, unless it has its own.

    `signature` is PyTorch's, with a method's receiver first. A parameter whose default is `...` is left out of the
    template when the call leaves it out. Arguments such as `device=` are dropped without being listed.

    `template` is a Python expression over the parameters and `jax`, `jnp`, `np`, `nnx`, `support` and `rngs`, the
    random stream. A `*sizes` parameter is spliced in by `*sizes`, and gathered into one sequence by `sizes`. Brackets
    and imports are added as they are needed.
    """

    names: str
    signature: str
    template: str
    _: KW_ONLY
    when: Condition | None = None  # The row applies only to calls for which this holds.
    returns: str = tag.TENSOR  # The result's tag, for inference in code that never ran.
    keeps_dtype: bool = False  # The result has the first argument's dtype, whatever those of the others are.
    writes_variable: bool = False  # Given an `nnx.Variable` as its first argument, the new code sets it.

    @functools.cached_property
    def parameters(self) -> ast.arguments:
        """The parsed signature."""
        function = ast.parse(f"def rule({self.signature}): ...").body[0]
        assert isinstance(function, ast.FunctionDef)
        return function.args

    @functools.cached_property
    def defaults(self) -> dict[str, str]:
        """The code of each parameter's default, by name."""
        parameters = self.parameters
        pairs = [
            *zip(reversed(parameters.args), reversed(parameters.defaults), strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        return {parameter.arg: ast.unparse(default) for parameter, default in pairs if default is not None}

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        """The names that the template uses."""
        return frozenset(node.id for node in ast.walk(ast.parse(self.template)) if isinstance(node, ast.Name))

    @functools.cached_property
    def repeats(self) -> frozenset[str]:
        """The names that the template uses more than once."""
        names = [node.id for node in ast.walk(ast.parse(self.template)) if isinstance(node, ast.Name)]
        return frozenset(name for name in names if names.count(name) > 1)

    @property
    def draws(self) -> bool:
        """Whether the new code draws random numbers."""
        return "rngs" in self.mentions


@dataclass(frozen=True)
class Rename:
    """A row for an operator that the support library has, as `function`, with PyTorch's signature.

    The call keeps its arguments and its layout. The other fields mean what they do in a `Rule`.
    """

    names: str
    function: str
    extra: str = ""  # Keyword arguments to add, such as "rank=2".
    _: KW_ONLY
    returns: str = tag.TENSOR
    keeps_dtype: bool = False
    writes_variable: bool = False

    @property
    def draws(self) -> bool:
        return support_library.draws_random_numbers(self.function)

    @property
    def takes_array(self) -> bool:
        """Whether the first argument must be an array. Any other may be a variable."""
        takes_something_else = self.writes_variable or self.function in ("checkpoint", "kl_divergence")
        return self.returns in (tag.TENSOR, tag.TENSORS) and not takes_something_else


Row = Rule | Rename
