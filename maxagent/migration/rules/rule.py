"""The two kinds of row that the tables hold."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maxagent.migration import emit
from maxagent.migration import observation as tag
from maxagent.migration.observation import Tags


@dataclass(frozen=True)
class Facts:
    """What a row's condition may ask about a call: its arguments by parameter name, and its result."""

    tags: Mapping[str, Tags]
    code: Mapping[str, str]
    result: Tags

    def is_(self, parameter: str, *wanted: str) -> bool:
        return not self.tags.get(parameter, frozenset()).isdisjoint(wanted)

    def rank(self, parameter: str | None = None) -> int | None:
        """Of an argument or, by default, the result, if it was the same every time."""
        ranks = tag.tag_values(self.tags.get(parameter, frozenset()) if parameter else self.result, tag.RANK)
        return int(ranks.pop()) if len(ranks) == 1 else None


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
        return emit.draws_random_numbers(self.function)

    @property
    def takes_array(self) -> bool:
        """Whether the first argument must be an array. Any other may be a variable."""
        return self.returns in (tag.TENSOR, tag.TENSORS) and not self.function.startswith(("init_", "checkpoint"))


Row = Rule | Same


def is_tensor(parameter: str) -> Callable[[Facts], bool]:
    return lambda call: call.is_(parameter, tag.TENSOR)


def equals(parameter: str, *spellings: str) -> Callable[[Facts], bool]:
    """The argument is written as one of these. Strings are spelled with single quotes."""
    return lambda call: call.code.get(parameter, "").replace('"', "'") in spellings
