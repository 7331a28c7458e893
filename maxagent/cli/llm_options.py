"""The options that choose a language model, which several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxagent.errors import InputError

if TYPE_CHECKING:
    from maxagent import Llm

_OPTIONS = {
    "models": (list[str], "--model", "NAME", "The model to ask. Repeat it to use several."),
    "endpoint": (str, "--endpoint", "URL", "An OpenAI-compatible server, in place of Gemini."),
    "max_tokens": (int, "--max-tokens", "N", "The job's cap on tokens, across resumes; 2,000,000 by default."),
    "max_cost": (float, "--max-cost", "USD", "The job's cap on its estimated cost, across resumes."),
    "price": (str, "--price", "IN,OUT", "US dollars per million tokens, for a model whose price is not known."),
    "timeout": (float, "--llm-timeout", "SECONDS", "How long to wait for one reply; 300 by default."),
    "reply_tokens": (int, "--reply-tokens", "N", "The longest reply."),
}

LlmOptions = dict[str, Any]


def with_llm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add them to a command, whose parameter `llm_options` then gets those that were given, as fields of `Llm`."""

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        values = {name: arguments.pop(f"llm_{name}") for name in _OPTIONS}
        given = {name: value for name, value in values.items() if value not in (None, [])}
        if given and arguments.get("no_llm"):
            raise InputError(f"--no-llm contradicts {_OPTIONS[next(iter(given))][1]}. Leave one of them out.")
        command(**arguments, llm_options=given | ({"price": _prices(given["price"])} if "price" in given else {}))

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = [
        one.replace(kind=keyword) for one in inspect.signature(command).parameters.values() if one.name != "llm_options"
    ]
    for name, (kind, flag, metavar, help_text) in _OPTIONS.items():
        annotation = Annotated[kind | None, typer.Option(flag, metavar=metavar, help=help_text)]  # type: ignore[valid-type]
        own.append(inspect.Parameter(f"llm_{name}", keyword, default=None, annotation=annotation))
    expanded.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    expanded.__annotations__ = {one.name: one.annotation for one in own}
    return expanded


def _prices(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        return []  # `Llm` says what is expected.


def chosen_llm(given: LlmOptions, no_llm: bool) -> "Llm | None":
    """A model is used if one is named, or if there is a key for Gemini."""
    from maxagent.agents.llm import Llm
    from maxagent.agents.models.settings import HOW_TO_GET_A_MODEL, has_gemini

    llm = Llm(**given)
    if not llm.endpoint and not has_gemini() and "models" in given:
        raise InputError(f"There is no key for --model {llm.models[0]}. {HOW_TO_GET_A_MODEL}.")
    return llm if not no_llm and (llm.endpoint or has_gemini()) else None


def resumed_llm(stored: "Llm | None", given: LlmOptions, no_llm: bool) -> "Llm | None":
    """A run that began without a model sends nothing, unless one is named now."""
    if stored is None:
        return chosen_llm(given, no_llm) if "models" in given else None
    return None if no_llm else dataclasses.replace(stored, **given)
