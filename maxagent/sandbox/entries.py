"""Typed calls across the process boundary.

An entry is a function of one request that returns one reply. maxagent's own process never calls it, but hands it to
`sandbox.run`, and so its body may import worker code:

    @sandbox.entry(preload=_preload_jax)
    def interpret(request: InterpretRequest) -> InterpretReply:
        from maxagent.judge.worker.entries import interpretation

        return interpretation.interpret(request)

Requests and replies are dataclasses or pydantic models. They travel as JSON, and are validated on arrival.
"""

import functools
import importlib
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from maxagent.typed_json import JsonCodec

Request = TypeVar("Request")
Reply = TypeVar("Reply")
Preload = Callable[[], None]


@dataclass(frozen=True)
class Entry(Generic[Request, Reply]):
    """`preload` makes the slow imports. It runs once, in a server from which this entry's children are forked."""

    function: Callable[[Request], Reply]
    preload: Preload | None = None

    def encode_request(self, request: Request) -> str:
        return self._request_codec.encode(request)

    def answer(self, encoded_request: str) -> str:
        """Call the function. Only a child does this."""
        request = self._request_codec.decode(encoded_request)
        return self._reply_codec.encode(self.function(request))

    def decode_reply(self, encoded_reply: str) -> Reply:
        """Raises `ValueError` for what is not of the reply's type, which a child that ran foreign code may send."""
        return self._reply_codec.decode(encoded_reply)

    @functools.cached_property
    def _request_codec(self) -> JsonCodec[Request]:
        return JsonCodec(typing.get_type_hints(self.function)["request"])

    @functools.cached_property
    def _reply_codec(self) -> JsonCodec[Reply]:
        return JsonCodec(typing.get_type_hints(self.function)["return"])


def entry(*, preload: Preload | None = None) -> Callable[[Callable[[Request], Reply]], Entry[Request, Reply]]:
    """Declare an entry. It must stand at the top level of its module, and call its parameter `request`."""
    return lambda function: Entry(function, preload)


def address_of(function: Callable[..., Any]) -> str:
    """The name by which another process finds a top-level function, or the entry that was made of it."""
    return f"{function.__module__}:{function.__name__}"


def find(address: str) -> Any:
    module, name = address.split(":")
    return getattr(importlib.import_module(module), name)
