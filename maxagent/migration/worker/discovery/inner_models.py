"""The repository's own models, as arguments for a class that wraps one: a masked autoencoder, say, or a distiller."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from maxagent.migration.protocol.found_examples import FoundExample
from maxagent.migration.worker.discovery.constructions import Arguments

_NAMES_A_MODEL = re.compile(r"(^|_)(net|network|model|module|encoder|transformer|vit|backbone|teacher|student)$")


@dataclass(frozen=True)
class InnerModel:
    """The parts of an example that ran, as code."""

    construction: str
    keywords: Arguments  # Of the construction.
    first_input: str

    def arguments_for(self, options: Mapping[str, Sequence[str]], takers: Sequence[str]) -> Arguments:
        """This model for each of the `takers`, its own settings where the wrapper has the same, and else a guess."""
        others = {name: self.keywords.get(name, guesses[0]) for name, guesses in options.items()}
        return others | dict.fromkeys(takers, self.construction)


def takes_a_model(parameter: inspect.Parameter) -> bool:
    is_annotated = re.search(r"\bModule\b", str(parameter.annotation))
    return parameter.default is parameter.empty and bool(is_annotated or _NAMES_A_MODEL.search(parameter.name))


def inner_models(examples: Sequence[FoundExample], path: str) -> Iterator[InnerModel]:
    """One for each construction, those of the file at `path` first."""
    seen = set()
    for example in sorted(examples, key=lambda example: example.file != path):
        match ast.parse(example.code, mode="eval").body:
            case ast.Tuple([ast.Call() as call, ast.List([first, *_]), _]) if (code := ast.unparse(call)) not in seen:
                seen.add(code)
                keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg}
                yield InnerModel(code, keywords, ast.unparse(first))
