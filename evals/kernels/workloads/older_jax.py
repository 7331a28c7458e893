"""Put before a file that was written for an older JAX: the names that have since been removed."""

import jax._src.dtypes
import jax.experimental.pallas
import jax.experimental.pallas.tpu
import jax.numpy


def _restore_names():
    pl, pltpu = jax.experimental.pallas, jax.experimental.pallas.tpu
    pltpu.repeat = lambda array, repeats, axis: jax.numpy.concatenate([array] * repeats, axis)
    pltpu.ANY = pl.ANY
    pl.load = lambda ref, idx, mask=None, other=None: pltpu.load(ref.at[idx], mask=mask)
    pl.store = lambda ref, idx, val, mask=None: pltpu.store(ref.at[idx], val, mask=mask)
    clip = jax.numpy.clip
    jax.numpy.clip = lambda x, min=None, max=None, a_min=None, a_max=None: clip(
        x, a_min if min is None else min, a_max if max is None else max
    )
    jax._src.dtypes.bit_width = jax._src.dtypes.itemsize_bits


_restore_names()
