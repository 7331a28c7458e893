"""Values of a known type as JSON, for another process to read."""

import json
from typing import Generic, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

Value = TypeVar("Value")


class JsonCodec(Generic[Value]):
    """Writes and reads the values of one type.

    pydantic's own JSON would turn infinities into null, and refuse the surrogates that stand for undecodable bytes.
    """

    def __init__(self, value_type: type[Value]) -> None:
        self._adapter = TypeAdapter(value_type)

    def encode(self, value: Value) -> str:
        return json.dumps(self._adapter.dump_python(value), default=to_jsonable_python)

    def decode(self, text: str) -> Value:
        """Raises `ValueError` for what is not of the type."""
        return self._adapter.validate_python(json.loads(text))
