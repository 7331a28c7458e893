"""The two kinds of row that the tables hold."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags


@dataclass(frozen=True)
class Facts:
    """What a row's condition may ask about a call: its arguments by parameter name, and its result."""

    tags: Mapping[str, Tags]
    code: Mapping[str, str]
    result: Tags
    is_always_floating: Callable[[str], bool]
    has_axes: Callable[[str], bool]
    may_hold_integers: Callable[[str], bool]

    def is_(self, parameter: str, *wanted: str) -> bool:
        return not self.tags.get(parameter, frozenset()).isdisjoint(wanted)

    def was_observed(self, parameter: str) -> bool:
        """For a tensor: whether an example reached it, so that its tags are more than inferred."""
        return bool(tag.tag_values(self.tags.get(parameter, frozenset()), tag.RANK))

    def holds_floats(self, parameter: str) -> bool:
        """By the source, or by the examples where those can be relied on."""
        was_floating = self.is_(parameter, tag.FLOATING) and not self.may_hold_integers(parameter)
        return was_floating or self.is_always_floating(parameter)

    def literal(self, parameter: str) -> object:
        """Its value, if it is written as a literal, or else `...`."""
        try:
            return ast.literal_eval(self.code.get(parameter, "..."))
        except (ValueError, SyntaxError):
            return ...

    def is_comparison(self, parameter: str) -> bool:
        """Whether it is written as a comparison, and so holds bools for every caller."""
        return isinstance(ast.parse(f"({self.code[parameter]})", mode="eval").body, ast.Compare)


@dataclass(frozen=True)
class Rule:
    """Rewrites calls that fit `signature`, PyTorch's own, as `template`. The first row that fits a call wins.

    `names` holds short names such as `F.relu`; a bare `cos` stands for `torch.cos` and `Tensor.cos`. In-place forms
    are derived. A parameter whose default is `...` is left out of the template when the call leaves it out. A
    `*sizes` parameter is spliced in by `*sizes`, and gathered into one sequence by `sizes`.
    """

    names: str
    signature: str
    template: str
    when: Callable[[Facts], bool] | None = None
    returns: str = tag.TENSOR

    @functools.cached_property
    def parameters(self) -> ast.arguments:
        function = ast.parse(f"def rule({self.signature}): ...").body[0]
        assert isinstance(function, ast.FunctionDef)
        return function.args

    @functools.cached_property
    def defaults(self) -> dict[str, str]:
        parameters = self.parameters
        pairs = [
            *zip(reversed(parameters.args), reversed(parameters.defaults), strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        return {parameter.arg: ast.unparse(default) for parameter, default in pairs if default is not None}

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        return frozenset(node.id for node in ast.walk(ast.parse(self.template)) if isinstance(node, ast.Name))

    @functools.cached_property
    def repeats(self) -> frozenset[str]:
        names = [node.id for node in ast.walk(ast.parse(self.template)) if isinstance(node, ast.Name)]
        return frozenset(name for name in names if names.count(name) > 1)

    @property
    def draws(self) -> bool:
        return "rngs" in self.mentions


@dataclass(frozen=True)
class Same:
    """The support library has this function with PyTorch's signature, so the call keeps its arguments and layout."""

    names: str
    function: str
    extra: str = ""
    returns: str = tag.TENSOR

    @property
    def draws(self) -> bool:
        return support_library.draws_random_numbers(self.function)

    @property
    def takes_array(self) -> bool:
        """Whether the first argument must be an array. Any other may be a variable."""
        return self.returns in (tag.TENSOR, tag.TENSORS) and not self.function.startswith(("init_", "checkpoint"))


Row = Rule | Same


def is_tensor(parameter: str) -> Callable[[Facts], bool]:
    return lambda call: call.is_(parameter, tag.TENSOR)


def has_axes(call: Facts) -> bool:
    """PyTorch lets axis 0 or -1 of a 0-d tensor be named, where `jnp` raises."""
    named = [call.literal(parameter) for parameter in ("dim", "dim0", "dim1")]
    axes = [axis for value in named for axis in (value if isinstance(value, list | tuple) else [value])]
    return any(isinstance(axis, int) and axis not in (0, -1) for axis in axes) or call.has_axes("input")


def promotes_otherwise(*parameters: str) -> Callable[[Facts], bool]:
    """Whether JAX may find another dtype for these operands than PyTorch does."""

    def condition(call: Facts) -> bool:
        numbers = [name for name in parameters if call.is_(name, tag.INT, tag.FLOAT) and not call.is_(name, tag.TENSOR)]
        tensors = [name for name in parameters if name not in numbers]
        if not tensors or any(call.is_(name, tag.NUMPY_SCALAR) for name in numbers):
            return True
        if len(tensors) > 1:
            return not all(call.was_observed(name) and call.has_axes(name) for name in tensors)
        (tensor,) = tensors
        if any(call.is_(name, tag.FLOAT) for name in numbers):
            return not call.holds_floats(tensor)
        return call.is_(tensor, tag.BOOLEAN)

    return condition


def equals(parameter: str, *spellings: str) -> Callable[[Facts], bool]:
    """The argument is written as one of these. Strings are spelled with single quotes."""
    return lambda call: call.code.get(parameter, "").replace('"', "'") in spellings
