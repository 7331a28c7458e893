"""Put before a file that was written for an older JAX: the Pallas names that have since been removed."""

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
    jax._src.dtypes.bit_width = jax._src.dtypes.itemsize_bits


_restore_names()
