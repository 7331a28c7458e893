"""A model's training step, as a function of plain arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxagent.errors import InputError
from maxagent.optimization.worker.programs import Function

_LEARNING_RATE = 1e-4


def moments_of(arrays: Sequence[Any], parameters: Sequence[int]) -> list[Any]:
    """AdamW's state before the first step, which the step takes after the model's arrays."""
    return [jnp.zeros_like(arrays[place]) for place in (*parameters, *parameters)]


def training_step(forward: Function, parameters: Sequence[int]) -> Function:
    """The loss, its gradient for the arrays at the places `parameters`, and one update by AdamW.

    The step returns the loss and then the first moments, which are the gradients scaled, and then the rest.
    """

    def step(*arrays_and_moments: Any) -> list[Any]:
        count = len(parameters)
        arrays, moments = arrays_and_moments[: -2 * count], list(arrays_and_moments[-2 * count :])

        def loss_at(values: list[Any]) -> Any:
            return _loss_among(
                forward(*(dict(enumerate(arrays)) | dict(zip(parameters, values, strict=True))).values())
            )

        values = [arrays[place] for place in parameters]
        loss, gradients = jax.value_and_grad(loss_at)(values)
        optimiser = optax.adamw(_LEARNING_RATE)
        adam, *others = optimiser.init(values)
        state = adam._replace(mu=moments[:count], nu=moments[count:]), *others
        updates, (adam, *_) = optimiser.update(gradients, state, values)
        return [loss, *adam.mu, *adam.nu, *optax.apply_updates(values, updates)]

    return step


def loss_and_gradients(outputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """What to compare of a step's outputs. The update itself turns a tiny gradient's rounding into a whole step."""
    return outputs[0], list(outputs[1 : 1 + len(outputs) // 3])


def _loss_among(outputs: list[Any]) -> Any:
    for output in outputs:
        if output.ndim == 0 and jnp.issubdtype(output.dtype, jnp.floating):
            return output
    raise InputError(
        "--train needs a loss, and the example returns no float scalar. Give it its labels, or yield a function that "
        "takes the model and returns the loss, as in `yield loss, (model, x, y), {}`."
    )
