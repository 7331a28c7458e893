"""The options that choose a language model, which several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from maxagent.errors import InputError

if TYPE_CHECKING:
    from maxagent import Llm


class _Option(NamedTuple):
    """A command-line option that sets one field of `Llm`."""

    type: Any
    flag: str
    metavar: str
    help: str


_OPTIONS = {
    "models": _Option(list[str], "--model", "NAME", "The model to ask. Repeat it to use several."),
    "endpoint": _Option(str, "--endpoint", "URL", "An OpenAI-compatible server, in place of Gemini."),
    "max_tokens": _Option(int, "--max-tokens", "N", "The job's cap on tokens, across resumes; 2,000,000 by default."),
    "max_cost": _Option(float, "--max-cost", "USD", "The job's cap on its estimated cost, across resumes."),
    "price": _Option(str, "--price", "IN,OUT", "US dollars per million tokens, for a model whose price is not known."),
    "timeout": _Option(float, "--llm-timeout", "SECONDS", "How long to wait for one reply; 300 by default."),
    "reply_tokens": _Option(int, "--reply-tokens", "N", "The longest reply."),
}

LlmOptions = dict[str, Any]  # The options that were given, as keyword arguments for `Llm`.


def with_llm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, whose parameter `llm_options` then gets those that were given."""

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        values = {field: arguments.pop(f"llm_{field}") for field in _OPTIONS}
        given = {field: value for field, value in values.items() if value not in (None, [])}
        if given and arguments.get("no_llm"):
            first = _OPTIONS[next(iter(given))]
            raise InputError(f"--no-llm contradicts {first.flag}. Leave one of them out.")
        if "price" in given:
            given["price"] = _prices(given["price"])
        command(**arguments, llm_options=given)

    # Typer finds a command's options in its signature and its annotations.
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "llm_options"]
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
    parameters += [_parameter(field, option) for field, option in _OPTIONS.items()]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _parameter(field: str, option: _Option) -> inspect.Parameter:
    optional_type = option.type | None
    declaration = typer.Option(option.flag, metavar=option.metavar, help=option.help)
    annotation = Annotated[optional_type, declaration]  # type: ignore[valid-type]
    return inspect.Parameter(f"llm_{field}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _prices(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        return []  # `Llm` says what is expected.


def chosen_llm(given: LlmOptions, no_llm: bool) -> "Llm | None":
    """The model for a new job, if there is one: that at an endpoint, or Gemini if there is a key for it."""
    from maxagent.agents.llm import Llm
    from maxagent.agents.models.settings import HOW_TO_GET_A_MODEL, has_gemini

    llm = Llm(**given)
    is_reachable = bool(llm.endpoint) or has_gemini()
    if "models" in given and not is_reachable:
        raise InputError(f"There is no key for --model {llm.models[0]}. {HOW_TO_GET_A_MODEL}.")
    return llm if is_reachable and not no_llm else None


def resumed_llm(stored: "Llm | None", given: LlmOptions, no_llm: bool) -> "Llm | None":
    """The model for a resumed run. One that began without a model sends nothing, unless one is named now."""
    if stored is None:
        return chosen_llm(given, no_llm) if "models" in given else None
    return None if no_llm else dataclasses.replace(stored, **given)
