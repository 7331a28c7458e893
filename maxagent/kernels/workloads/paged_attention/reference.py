"""Decoding from a paged cache of [page, key head, position, feature]. `tables` gives each sequence's pages in order."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

CONFIG = {"sequences": 64, "query_heads": 64, "key_heads": 8, "head_dim": 128, "page_size": 128, "pages": 32}


def sequence_lengths() -> np.ndarray:
    """From three quarters of the room to all of it, and the same in every job, so that times can be compared."""
    room = CONFIG["pages"] * CONFIG["page_size"]
    return np.ceil(room * np.linspace(0.751, 1, CONFIG["sequences"])).astype(np.int32)


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    sequences, head_dim, pages = CONFIG["sequences"], CONFIG["head_dim"], CONFIG["pages"]
    query_key, table_key, *cache_keys = jax.random.split(jax.random.key(0), 4)
    cache = sequences * pages, CONFIG["key_heads"], CONFIG["page_size"], head_dim
    return (
        jax.random.normal(query_key, (sequences, CONFIG["query_heads"], head_dim), dtype),
        *(jax.random.normal(key, cache, dtype) for key in cache_keys),
        jnp.asarray(sequence_lengths()),
        jax.random.permutation(table_key, sequences * pages).reshape(sequences, pages),
    )


def workload(
    queries: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, tables: jax.Array
) -> jax.Array:
    sequences, _, head_dim = queries.shape
    grouped = queries.reshape(sequences, keys.shape[1], -1, head_dim)
    score_dtype = jnp.promote_types(queries.dtype, jnp.float32)
    scores = jnp.einsum("shgd,sphtd->shgpt", grouped, keys[tables], preferred_element_type=score_dtype) * head_dim**-0.5
    positions = jnp.arange(tables.shape[1])[:, None] * keys.shape[2] + jnp.arange(keys.shape[2])
    weights = jax.nn.softmax(jnp.where(positions < lengths[:, None, None, None, None], scores, -jnp.inf), axis=(3, 4))
    return jnp.einsum("shgpt,sphtd->shgd", weights.astype(values.dtype), values[tables]).reshape(queries.shape)


def get_flops() -> int:
    return 4 * int(sequence_lengths().sum()) * CONFIG["query_heads"] * CONFIG["head_dim"]


def get_bytes(itemsize: int) -> int:
    """Of the cached positions that are in use, the queries and the output."""
    vectors = int(sequence_lengths().sum()) * CONFIG["key_heads"] + CONFIG["sequences"] * CONFIG["query_heads"]
    return 2 * itemsize * vectors * CONFIG["head_dim"]
