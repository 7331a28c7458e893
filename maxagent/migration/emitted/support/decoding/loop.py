"""`DecodingLoop`, which decides for each call of a model whether a compiled program can stand in for it."""

import collections
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.decoding.programs import _Growth, _growth_between, _Program
from maxagent.migration.emitted.support.decoding.resizing import _is_on_one_device
from maxagent.migration.emitted.support.decoding.runner import _extends, _Runner
from maxagent.migration.emitted.support.decoding.snapshots import _Identity, _Snapshot, _Uncompilable

_PROGRAMS: collections.deque[_Program] = collections.deque(maxlen=16)  # Kept for later loops.
_REFUSED: collections.deque[list[Any]] = collections.deque(maxlen=16)  # The structures of calls that had no program.
_IRREGULAR = "its result holds NaN, or one of its indices is out of range"
_MOST_CALLEES = 256
_MOST_PROGRAMS = 4  # For one function in one loop. More would take longer to compile than they save.
_MOST_PLAIN_CALLS = 8  # After so many in a row, the loop stops looking for a program.


class _PlainCall(NamedTuple):
    """A call that ran as it is written: its objects before, and its objects and result after."""

    before: _Snapshot
    after: _Snapshot


class DecodingLoop:
    """Makes one call of a loop: that of a model on a sequence that grows, or with a cache that does.

    `loop.call(model, tokens)` gives the result of `model(tokens)`, and makes the same changes to the objects that it
    can reach. The first call runs as written. Later ones run as one program for many lengths, once that has reproduced
    the first. A call that cannot be compiled safely goes on running as written, and the log says why.
    """

    def __init__(self) -> None:
        self._callees: dict[_Identity, _Callee] = {}  # An inner loop may call each of a model's layers.

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        key = _Identity(getattr(function, "__self__", function))
        if key not in self._callees and len(self._callees) < _MOST_CALLEES:
            self._callees[key] = _Callee()
        is_traced = isinstance(jax.device_put(0), jax.core.Tracer)
        if key not in self._callees or is_traced or jax.config.values["jax_disable_jit"]:
            return function(*args, **kwargs)
        return self._callees[key].call(function, args, kwargs)


class _Callee:
    """What one loop has learnt about one function."""

    def __init__(self) -> None:
        self._has_given_up = False
        self._runners: dict[_Program, _Runner] = {}
        self._last_plain: _PlainCall | None = None
        self._plain_calls = 0
        self._obstacle = "its arguments or its objects change in more than their length"

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._has_given_up:
            return function(*args, **kwargs)
        roots = args, kwargs, function
        try:
            before = _Snapshot(roots)
            is_traced = any(isinstance(array, jax.core.Tracer) for array in before.arrays())
            finish = None if is_traced else self._compiled(before)
        except Exception as error:  # Nothing has changed yet, and a fault of the model's own recurs below.
            self._give_up(function, _reason_for(error))
            finish = None
        if finish:
            self._last_plain, self._plain_calls = None, 0
            return finish()
        result = function(*args, **kwargs)
        if not self._has_given_up and not is_traced:
            self._last_plain = _PlainCall(before, _Snapshot((*roots, result)))
            self._plain_calls += 1
            if self._plain_calls == _MOST_PLAIN_CALLS:
                self._give_up(function, self._obstacle)
        return result

    def _compiled(self, call: _Snapshot) -> Callable[[], Any] | None:
        """Run the call as a program, if there is one. The result applies its changes and gives its result."""
        if not all(map(_is_on_one_device, call.arrays())):
            raise _Uncompilable("its arrays are sharded")
        program = next((program for program in tuple(_PROGRAMS) if program.holds_for(call)), None) or self._learn(call)
        if program is None:
            return None
        if program not in self._runners:
            self._runners[program] = _Runner(program)
        length = program.length_of(call)
        outputs = self._runners[program].outputs(call.arrays(), length)
        if outputs is None:
            self._obstacle = _IRREGULAR
            return None
        return lambda: program.outcome.apply(call, outputs, length)

    def _learn(self, call: _Snapshot) -> _Program | None:
        """A new program that holds for this call, and that has reproduced the plain call before it."""
        plain = self._last_plain
        if len(self._runners) >= _MOST_PROGRAMS:
            return None
        if plain is None or (growth := _growth_between(plain.before, call)) is None:
            return None
        if plain.before.structure.nodes in tuple(_REFUSED):  # An earlier loop has tried, and said why.
            self._has_given_up, self._runners, self._last_plain = True, {}, None
            return None
        try:
            return self._checked_program(plain, call, growth)
        except Exception:
            _REFUSED.appendleft(plain.before.structure.nodes)
            raise

    def _checked_program(self, plain: _PlainCall, call: _Snapshot, growth: _Growth) -> _Program | None:
        program = _Program(plain.before, growth, may_cache=_extends(call.arrays(), plain.before.arrays()))
        if not program.holds_for(call):
            self._obstacle = "it takes other branches at each length"
            return None
        runner, length = _Runner(program), program.length_of(plain.before)
        outputs = runner.outputs(plain.before.arrays(), length)
        if outputs is None:
            self._obstacle = _IRREGULAR
            return None
        roots = plain.before.structure.build(plain.before.leaves)
        result = program.outcome.apply(_Snapshot(roots), outputs, length)
        if not _are_alike(_Snapshot((*roots, result)), plain.after):
            raise _Uncompilable("its compiled form gave another result")
        self._runners[program] = runner
        _PROGRAMS.appendleft(program)
        return program

    def _give_up(self, function: Any, reason: str) -> None:
        self._has_given_up, self._runners, self._last_plain = True, {}, None
        name = getattr(function, "__qualname__", type(function).__name__)
        logging.getLogger(__name__).warning("%s is not compiled as a whole, because %s.", name, reason)


def _reason_for(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return first_line if isinstance(error, _Uncompilable) else f"tracing it raised {type(error).__name__}: {first_line}"


def _are_alike(got: _Snapshot, expected: _Snapshot) -> bool:
    """Whether two snapshots differ by no more than rounding."""
    if got.structure.nodes != expected.structure.nodes or got.sizes() != expected.sizes():
        return False
    has_few_bits = any(array.dtype in (jnp.bfloat16, jnp.float16) for array in expected.arrays())
    tolerance = 5e-2 if has_few_bits or jax.default_backend() != "cpu" else 1e-3
    pairs = zip(got.arrays(), expected.arrays(), strict=True)
    return all(new is old or _is_close(new, old, tolerance) for new, old in pairs)


def _is_close(got: jax.Array, expected: jax.Array, tolerance: float) -> bool:
    if not isinstance(got.dtype, np.dtype):  # A random key.
        return bool((got == expected).all())
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return np.array_equal(got, expected)
    new, old = (np.asarray(array).astype(np.complex128) for array in (got, expected))
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(new, old, rtol=0, atol=tolerance * scale)
