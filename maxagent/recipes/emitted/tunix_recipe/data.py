"""Reading rows of JSON, and turning them into batches of tokens.

A prompt is a text, or a list of messages for the tokenizer's chat template. A completion is a text, or such a list.
"""

import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import numpy as np

from .errors import refuse

# Tunix masks every token that equals its padding. A tokenizer's own often ends a turn too, so this is no real token.
PAD = -1

Row = dict[str, Any]
Example = TypeVar("Example")


class Texts:
    """Turns prompts and completions into tokens. Each method raises `ValueError` for a bad one."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self.tokenizer, self._vocabulary = tokenizer, vocabulary

    def prompt_text(self, prompt: Any) -> str:
        return prompt if isinstance(prompt, str) else self._chat(prompt, add_generation_prompt=True)

    def prompt(self, prompt: Any) -> list[int]:
        # A chat template writes the special tokens itself.
        return self._tokens(self.prompt_text(prompt), add_special_tokens=isinstance(prompt, str))

    def completion(self, prompt: Any, completion: Any) -> list[int]:
        """The tokens that follow the prompt's, with those that end the text or the turn."""
        if isinstance(prompt, str):
            if not isinstance(completion, str):
                raise ValueError("a prompt that is a text needs a completion that is one")
            end = self.tokenizer.eos_token
            return self._tokens(completion if not end or completion.endswith(end) else completion + end)
        messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        start, whole = self.prompt_text(prompt), self._chat([*prompt, *_checked(messages)])
        if not whole.startswith(start):
            raise ValueError("the chat template writes the prompt in another way once it is answered")
        return self._tokens(whole.removeprefix(start))

    def end_token(self, prompt: Any) -> int | None:
        """What ends an answer to this prompt. In some chat templates, such as Gemma's, it does not end the text."""
        try:
            tokens = self.completion(prompt, "")
        except ValueError:
            tokens = []
        added = self.tokenizer.added_tokens_decoder
        special = [token for token in tokens if token in added and added[token].special]
        return special[-1] if special else self.tokenizer.eos_token_id

    def _chat(self, messages: Any, **options: bool) -> str:
        _checked(messages)
        if not self.tokenizer.chat_template:
            raise ValueError("it has messages, and the tokenizer has no chat template")
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if max(tokens, default=0) >= self._vocabulary:
            refuse(f"the tokenizer gives token {max(tokens)}, and the model has {self._vocabulary}. Give its own.")
        return tokens


def _checked(messages: Any) -> list[Row]:
    is_list = isinstance(messages, list) and messages
    if not is_list or not all(isinstance(message, dict) and "role" in message for message in messages):
        raise ValueError(f"{json.dumps(messages)[:40]} is neither a text nor a list of messages with roles")
    # Many templates would write nothing, or the word None.
    if any(message.get("content") is None and not message.get("tool_calls") for message in messages):
        raise ValueError("a message has no content")
    return messages


def read(file: Path, convert: Callable[[Row], tuple[Example, int]], max_length: int) -> list[Example]:
    """The examples in a file. `convert` makes each from its row, and also gives its length in tokens."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        refuse(f"cannot read {file} ({error}). Give --data a UTF-8 file with one JSON object on each line.")
    converted = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("it is no JSON object")
            converted.append(convert(row))
        except json.JSONDecodeError as error:
            refuse(f"{file}, line {number}: {error.msg} at column {error.colno}. Put one JSON object on each line.")
        except (KeyError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            refuse(f"{file}, line {number}: {cause}. Mend that line; --help shows the format.")
    examples = [example for example, length in converted if length <= max_length]
    if not examples:
        refuse(f"{file} has no row of at most {max_length} tokens. Add rows, or raise --max-length.")
    if left_out := len(converted) - len(examples):
        print(f"Left out {left_out} of {len(converted)} rows, which have over {max_length} tokens.", file=sys.stderr)
    return examples


def batches(examples: Sequence[Example], size: int, steps: int, seed: int) -> Iterator[list[Example]]:
    """A batch for each step. Each epoch has its own order, which is the same again after a resumption."""
    generator = np.random.default_rng(seed % 2**32)
    order = itertools.chain.from_iterable(generator.permutation(len(examples)) for _ in itertools.count())
    for _ in range(steps):
        yield [examples[index] for index in itertools.islice(order, size)]


def padded(rows: Sequence[Sequence[int]], length: int, *, on_the_left: bool = False) -> np.ndarray:
    array = np.full((len(rows), length), PAD, np.int32)
    for index, row in enumerate(rows):
        start = length - len(row) if on_the_left else 0
        array[index, start : start + len(row)] = row
    return array
