"""The short-time Fourier transform and its inverse, with PyTorch's framing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SIGNAL_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def stft(
    input: jax.Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> jax.Array:
    """`[..., frequencies, frames]`. Unless the result is complex, a last axis holds its two parts."""
    weights = _centred_window(window, win_length, n_fft, input.real.dtype)
    is_complex = jnp.iscomplexobj(input) or jnp.iscomplexobj(weights)
    if center:
        input = _padded_signal(input, n_fft // 2, n_fft // 2, pad_mode)
    if input.shape[-1] < n_fft:
        raise ValueError(f"stft needs at least n_fft={n_fft} samples, and has {input.shape[-1]}")
    hop = hop_length or n_fft // 4
    frames = input[..., _frame_places(1 + (input.shape[-1] - n_fft) // hop, n_fft, hop)] * weights
    transform = jnp.fft.rfft if (not is_complex if onesided is None else onesided) else jnp.fft.fft
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    if is_complex if return_complex is None else return_complex:
        return spectra
    return jnp.stack([spectra.real, spectra.imag], axis=-1)


def istft(
    input: jax.Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> jax.Array:
    """The signal whose `stft` is nearest to `input`. A sample that no window covers is NaN, where PyTorch raises."""
    weights = _centred_window(window, win_length, n_fft, input.real.dtype)
    spectra, norm = input.mT, "ortho" if normalized else None
    if return_complex:
        frames = jnp.fft.ifft(spectra, norm=norm)
    else:
        frames = jnp.fft.irfft(spectra[..., : n_fft // 2 + 1], n_fft, norm=norm)
    places = _frame_places(frames.shape[-2], n_fft, hop_length or n_fft // 4)
    whole = int(places[-1, -1]) + 1
    signal = jnp.zeros((*frames.shape[:-2], whole), frames.dtype).at[..., places].add(frames * weights)
    coverage = jnp.zeros(whole, weights.dtype).at[places].add(weights**2)
    start = n_fft // 2 if center else 0
    end = whole - start if length is None else start + length
    return _padded_signal(signal[..., start:end] / coverage[start:end], 0, max(end - whole, 0))


def _padded_signal(signal: jax.Array, before: int, after: int, mode: str = "constant") -> jax.Array:
    return jnp.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(before, after)], _SIGNAL_PADDINGS[mode])


def _centred_window(window: Any, win_length: int | None, n_fft: int, dtype: Any) -> jax.Array:
    weights = jnp.ones(win_length or n_fft, dtype) if window is None else window[...]
    before = (n_fft - len(weights)) // 2
    return _padded_signal(weights, before, n_fft - len(weights) - before)


def _frame_places(frames: int, n_fft: int, hop: int) -> np.ndarray:
    """The index in the signal of each frame's samples."""
    return hop * np.arange(frames)[:, None] + np.arange(n_fft)
