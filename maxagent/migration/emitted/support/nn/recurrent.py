"""Recurrent layers, with PyTorch's gate order and its two biases."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import autocast_low
from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.dropout import dropout
from maxagent.migration.emitted.support.nn.initialisers import init_uniform
from maxagent.migration.emitted.support.nn.linear import _is_under_qwix, linear
from maxagent.migration.emitted.support.ops.choices import _chosen

_State = tuple[jax.Array, ...]


class PackedSequence(NamedTuple):
    """Sequences of unequal length, kept padded as `[time, batch, ...]` so that shapes stay static."""

    padded: jax.Array
    lengths: Any


def pack_padded_sequence(
    input: jax.Array, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    return PackedSequence(input.swapaxes(0, 1) if batch_first else input, lengths)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """The padded sequences and their lengths. Under jit, give `total_length`, which fixes the shape."""
    padded, lengths = sequence.padded, jnp.asarray(sequence.lengths)
    steps = total_length or int(max(sequence.lengths))
    padded = jnp.pad(padded, [(0, max(steps - len(padded), 0))] + [(0, 0)] * (padded.ndim - 1))[:steps]
    valid = (jnp.arange(steps)[:, None] < lengths).reshape(steps, -1, *[1] * (padded.ndim - 2))
    padded = jnp.where(valid, padded, padding_value)
    return padded.swapaxes(0, 1) if batch_first else padded, lengths


def pad_sequence(sequences: Sequence[jax.Array], batch_first: bool = False, padding_value: float = 0.0) -> jax.Array:
    """Stack sequences `[time, ...]` of unequal length into `[time, batch, ...]`, or `[batch, time, ...]`."""
    longest = max(map(len, sequences))
    widths = [[(0, longest - len(sequence))] + [(0, 0)] * (sequence.ndim - 1) for sequence in sequences]
    padded = [
        jnp.pad(sequence, width, constant_values=padding_value)
        for sequence, width in zip(sequences, widths, strict=True)
    ]
    return jnp.stack(padded, axis=0 if batch_first else 1)


def _tanh_step(from_input: jax.Array, from_hidden: jax.Array, state: _State) -> _State:
    return (jnp.tanh(from_input + from_hidden),)


def _relu_step(from_input: jax.Array, from_hidden: jax.Array, state: _State) -> _State:
    return (jax.nn.relu(from_input + from_hidden),)


def _gru_step(from_input: jax.Array, from_hidden: jax.Array, state: _State) -> _State:
    inputs, hiddens = jnp.split(from_input, 3, axis=-1), jnp.split(from_hidden, 3, axis=-1)
    reset, update = jax.nn.sigmoid(inputs[0] + hiddens[0]), jax.nn.sigmoid(inputs[1] + hiddens[1])
    return ((1 - update) * jnp.tanh(inputs[2] + reset * hiddens[2]) + update * state[0],)


def _lstm_step(from_input: jax.Array, from_hidden: jax.Array, state: _State) -> _State:
    input_gate, forget_gate, proposal, output_gate = jnp.split(from_input + from_hidden, 4, axis=-1)
    cell = jax.nn.sigmoid(forget_gate) * state[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(proposal)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


class _Recurrent(Module):
    """The base of the recurrent layers and cells. A subclass gives its number of gates, and its `_step`."""

    _gates, _state_parts, proj_size = 1, 1, 0
    _step: Callable[[jax.Array, jax.Array, _State], _State]

    def _add_weights(self, suffix: str, input_size: int, dtype: Any) -> None:
        rows = self._gates * self.hidden_size
        shapes: dict[str, Any] = {
            "weight_ih": (rows, input_size),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": rows, "bias_hh": rows}
        if self.proj_size:
            shapes["weight_hr"] = self.proj_size, self.hidden_size
        for name, shape in shapes.items():
            setattr(self, name + suffix, nnx.Param(jnp.zeros(shape, dtype)))

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        for parameter in self.parameters():
            init_uniform(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5, rngs=rngs)

    def _project(self, input: jax.Array, name: str) -> jax.Array:
        return linear(input, getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None))

    def _next_state(self, from_input: jax.Array, state: _State, suffix: str) -> _State:
        from_hidden = self._project(state[0], f"hh{suffix}")
        proposed = self._step(_widened(from_input), _widened(from_hidden), state)
        hidden, *cell = (part.astype(jnp.result_type(from_input, *state)) for part in proposed)
        return self._project(hidden, f"hr{suffix}") if self.proj_size else hidden, *cell

    def _autocast(self, state: _State) -> _State:
        """On a CPU, PyTorch computes gates in the compute dtype and leaves the state that they scale as it is."""
        return autocast_low(state, None if self._gates == 1 else "cuda")

    def _initial_state(self, given: Any, leading: tuple[int, ...], dtype: Any) -> _State:
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: self._state_parts]
        shapes = [(*leading, size) for size in sizes]
        if given is None:
            return tuple(jnp.zeros(shape, dtype) for shape in shapes)
        state = tuple(part[...] for part in (given if self._state_parts > 1 else [given]))
        if (found := [part.shape for part in state]) != shapes:
            raise ValueError(f"For this input the hidden state must have the shapes {shapes}, not {found}")
        return state


class RNNCellBase(_Recurrent):
    """The base of the cells, which take one step on `[batch, input_size]` with a state `[batch, hidden_size]`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, dtype)
        self.reset_parameters(rngs=make_rngs(rngs))

    def __call__(self, input: jax.Array, hx: Any = None) -> Any:
        if input.ndim not in (1, 2):
            raise ValueError(f"{type(self).__name__} takes an input of 1 or 2 axes, not {input.ndim}")
        state = self._initial_state(hx, input.shape[:-1], input.dtype)
        state = self._next_state(self._project(input, "ih"), self._autocast(state), "")
        return state if self._state_parts > 1 else state[0]


class RNNCell(RNNCellBase):
    """One step of an Elman network. `nonlinearity` is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, dtype=dtype, rngs=rngs)
        self._step = _chosen("nonlinearity", nonlinearity, {"tanh": _tanh_step, "relu": _relu_step})


class GRUCell(RNNCellBase):
    """One step of a gated recurrent unit."""

    _gates, _step = 3, staticmethod(_gru_step)


class LSTMCell(RNNCellBase):
    """One step of an LSTM, whose state is the pair (hidden, cell)."""

    _gates, _state_parts, _step = 4, 2, staticmethod(_lstm_step)


class RNNBase(_Recurrent):
    """The base of the layers that run over `[time, batch, input_size]`, or with `batch_first` over its transpose.

    A call returns all outputs and the last state, which is `[num_layers × directions, batch, hidden_size]`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not 0 <= proj_size < hidden_size or (proj_size and self._state_parts == 1):
            raise ValueError(f"proj_size is {proj_size}. Only an LSTM takes one, and it must be less than hidden_size")
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"num_layers must be positive and dropout from 0 to 1, not {num_layers} and {dropout}")
        rngs = make_rngs(rngs)
        self.proj_size = proj_size
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            features = len(self._directions) * (proj_size or hidden_size) if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", features, dtype)
        self.reset_parameters(rngs=rngs)
        self.rngs = rngs.fork()

    @property
    def all_weights(self) -> list[list[Any]]:
        parameters, count = list(self.parameters()), (4 if self.bias else 2) + bool(self.proj_size)
        return [parameters[start : start + count] for start in range(0, len(parameters), count)]

    def flatten_parameters(self) -> None:
        """Only cuDNN needed this."""

    def _sweep(self, sequence: jax.Array, valid: jax.Array, state: _State, suffix: str) -> tuple[_State, jax.Array]:
        """Scan one layer in one direction. A step that is not `valid` leaves the state as it was."""

        def advance(state: _State, step: tuple[jax.Array, jax.Array]) -> tuple[_State, jax.Array]:
            proposed = self._next_state(step[0], state, suffix)
            state = tuple(jnp.where(step[1], new, old) for new, old in zip(proposed, state, strict=True))
            return state, state[0]

        steps = self._project(sequence, f"ih{suffix}"), valid
        state = tuple(part.astype(jnp.result_type(steps[0], *state)) for part in state)
        if _is_under_qwix(self):  # It makes its variables at a weight's first use, which cannot be inside a scan.
            self._next_state(steps[0][0], state, suffix)
        return jax.lax.scan(advance, state, steps, reverse=suffix.endswith("_reverse"))

    def __call__(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = isinstance(input, PackedSequence)
        swapped = not packed and self.batch_first and input.ndim == 3
        sequence = input.padded if packed else input
        if swapped:
            sequence = sequence.swapaxes(0, 1)
        if sequence.ndim not in (2, 3):
            raise ValueError(f"{type(self).__name__} takes an input of 2 or 3 axes, not {sequence.ndim}")
        valid = jnp.ones(len(sequence), bool)
        if packed:
            valid = (jnp.arange(len(sequence))[:, None] < jnp.asarray(input.lengths))[..., None]
        sweeps = self.num_layers * len(self._directions)
        initial = self._initial_state(hx, (sweeps, *sequence.shape[1:-1]), sequence.dtype)
        finals: list[_State] = []
        for layer in range(self.num_layers):
            if layer:
                sequence = dropout(sequence, self.dropout, self.training, rngs=self.rngs)
            outputs = []
            for direction in self._directions:
                state = self._autocast(tuple(part[len(finals)] for part in initial))
                state, output = self._sweep(sequence, valid, state, f"_l{layer}{direction}")
                finals.append(state)
                outputs.append(output)
            sequence = jnp.concatenate(outputs, axis=-1)
        final = tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))
        if swapped:
            sequence = sequence.swapaxes(0, 1)
        result = input._replace(padded=sequence) if packed else sequence
        return result, final if self._state_parts > 1 else final[0]


class RNN(RNNBase):
    """An Elman network over `[time, batch, input_size]`. `nonlinearity` is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        rngs: nnx.Rngs | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, rngs=rngs, **kwargs)
        self._step = _chosen("nonlinearity", nonlinearity, {"tanh": _tanh_step, "relu": _relu_step})


class GRU(RNNBase):
    """Gated recurrent units over `[time, batch, input_size]`."""

    _gates, _step = 3, staticmethod(_gru_step)


class LSTM(RNNBase):
    """An LSTM over `[time, batch, input_size]`, whose state is the pair (hidden, cell)."""

    _gates, _state_parts, _step = 4, 2, staticmethod(_lstm_step)

    def _autocast(self, state: _State) -> _State:
        return autocast_low(state)
