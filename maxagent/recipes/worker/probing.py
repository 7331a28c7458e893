"""Finding out how a model gives its logits, and checking that no position sees a later one."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration import SUPPORT_MODULE
from maxagent.migration.worker.public import ProjectImporter
from maxagent.recipes.emitted.tunix_recipe.data import PAD
from maxagent.recipes.protocol import CausalModel, NoCausalModel, OldSupport, ProbeRequest

_NEEDED = ("make_mesh", "shard", "state_dict", "save_state_dict")
# Some models give the logits of every position only if they have targets. Some take the length before the batch.
_CALLS = (("(tokens,)", "{}"), ("(tokens, tokens)", "{}"), ("(tokens.T,)", "{}.swapaxes(0, 1)"))
_OUTPUTS = ("output", "output.logits", 'output["logits"]', "output[0]", "output[1]")
_TOKENS = np.array([[1, 0, 1, 1], [1, 1, 0, 1]], np.int32)  # Every vocabulary has these two.
_ROUNDING = 1e-4  # Of the largest logit.


class _UnfitError(Exception):
    """Says why a model cannot be post-trained."""


def find_causal_model(request: ProbeRequest) -> CausalModel | NoCausalModel | OldSupport:
    importer = ProjectImporter(request.root, request.package)
    support = importlib.import_module(SUPPORT_MODULE)
    if missing := [name for name in _NEEDED if not hasattr(support, name)]:
        return OldSupport(missing)
    reasons = []
    for index, source in enumerate(request.builders):
        try:
            build = importer.run_file(f"builder_{index}.py", source).build_model
            model = build().eval()
        except Exception as error:
            reasons.append(f"building it raises {_described(error)}")
            continue
        try:
            return _describe(index, model, build, importer)
        except _UnfitError as error:
            reasons.append(f"{type(model).__name__} {error}")
    return NoCausalModel(reasons)


def _describe(index: int, model: Any, build: Callable[[], Any], importer: ProjectImporter) -> CausalModel:
    for parameter in model.parameters():
        if jnp.issubdtype(parameter.dtype, jnp.floating):
            parameter.set_value(parameter[...].astype(jnp.float32))  # As in training.
    is_pretrained = hasattr(model, "generation_config") and importer.path_of(type(model)) is not None
    arguments, logits_code, logits = _find_logits(model)
    return CausalModel(
        index=index,
        name=type(model).__name__,
        arguments=arguments,
        logits=logits_code,
        head=_head_of(model, logits.shape[-1]),
        pretrained_module=type(model).__module__ if is_pretrained else None,
        has_cache=is_pretrained and _cache_agrees(model, logits),
        builds_abstractly=is_pretrained or _builds_abstractly(build, model),
    )


def _builds_abstractly(build: Callable[[], Any], model: Any) -> bool:
    support = importlib.import_module(SUPPORT_MODULE)
    try:
        support.load_state_dict(nnx.eval_shape(build), support.state_dict(model))
    except Exception:  # Such as from a constructor that branches on an array's value.
        return False
    return True


def _find_logits(model: Any) -> tuple[str, str, np.ndarray]:
    """The code of the model's arguments, that of its logits, and those logits for `_TOKENS`."""
    problems = []
    for (arguments, layout), output in itertools.product(_CALLS, _OUTPUTS):
        logits = layout.format(output)
        call = functools.partial(_logits, arguments=arguments, logits=logits)
        try:
            shape = nnx.eval_shape(lambda model, call=call: call(model, _TOKENS, _TOKENS), model).shape
        except Exception as error:
            problems.append(error)
            continue
        if len(shape) != 3 or shape[:2] != _TOKENS.shape or _is_hidden_size(model, shape[-1]):
            continue
        try:
            return arguments, logits, _checked_logits(functools.partial(nnx.jit(call), model))
        except _UnfitError as error:
            problems.append(error)
    if unfit := [problem for problem in problems if isinstance(problem, _UnfitError)]:
        raise unfit[0]
    if len(problems) == len(_CALLS) * len(_OUTPUTS):
        raise _UnfitError(f"cannot be called on tokens alone under jit: {_described(problems[0])}")
    raise _UnfitError("gives no logits of the shape [batch, length, vocabulary]")


def _logits(model: Any, tokens: jax.Array, targets: jax.Array, *, arguments: str, logits: str) -> jax.Array:
    first, *others = eval(arguments, {"tokens": jnp.asarray(tokens)})
    return eval(logits, {"output": model(first, *(jnp.asarray(targets) for _ in others))})


def _is_hidden_size(model: Any, size: int) -> bool:
    tables = [module for module in model.modules() if hasattr(module, "num_embeddings")]
    return any(table.embedding_dim == size for table in tables) and all(
        table.num_embeddings != size for table in tables
    )


def _checked_logits(call: Any) -> np.ndarray:
    """The logits for `_TOKENS`, if each depends on nothing but its own and the earlier tokens of its row."""
    logits = np.asarray(call(_TOKENS, _TOKENS))
    if not np.isfinite(logits).all():
        raise _UnfitError("gives logits that are not finite")
    if not _is_close(call(_TOKENS, 1 - _TOKENS), logits):
        raise _UnfitError("needs an argument besides its tokens")
    changed = _TOKENS.copy()
    changed[0, 2:] = 1 - changed[0, 2:]
    is_unchanged = changed == _TOKENS
    if not _is_close(call(changed, changed)[is_unchanged], logits[is_unchanged]):
        raise _UnfitError("is not causal: a position's logits depend on later tokens, or on other rows")
    return logits


def _cache_agrees(model: Any, logits: np.ndarray) -> bool:
    """Whether the model gives the same logits from a padded prompt and a cache, as Tunix's sampler calls it."""
    from maxagent.recipes.emitted.tunix_recipe.adapter import TransformersAdapter

    padded = np.pad(_TOKENS, ((0, 0), (2, 0)), constant_values=PAD)
    size, is_token = padded.shape[1], padded != PAD
    arrays = padded, np.maximum(is_token.cumsum(1) - 1, 0), np.tri(size, dtype=bool) & is_token[:, None]

    @nnx.jit
    def in_two_calls(adapter: Any, tokens: jax.Array, positions: jax.Array, mask: jax.Array) -> jax.Array:
        cache = adapter.init_cache(len(tokens), size, jnp.float32)
        first, cache = adapter(tokens[:, :-1], positions[:, :-1], cache, mask[:, :-1])
        last, _ = adapter(tokens[:, -1:], positions[:, -1:], cache, mask[:, -1:])
        return jnp.concatenate([first[:, 2:], last], axis=1)

    try:
        return _is_close(in_two_calls(TransformersAdapter(model), *map(jnp.asarray, arrays)), logits)
    except Exception:  # Such as from a model whose cache holds a recurrent state.
        return False


def _head_of(model: Any, vocabulary: int) -> str | None:
    paths = [path for path, module in model.named_modules() if getattr(module, "out_features", None) == vocabulary]
    return paths[-1] if paths else None


def _is_close(actual: Any, expected: np.ndarray) -> bool:
    return bool(np.abs(actual - expected).max() <= _ROUNDING * np.abs(expected).max())


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')[:200]}"
