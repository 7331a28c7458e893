"""Reads and writes by index, against PyTorch's."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from parity import HEADER, Snippet, as_arrays, assert_same, check_function, rewrite, support, to_jax

SHAPE = (3, 4, 2, 3)


@pytest.fixture(autouse=True)
def without_range_check():
    """Migrated code must switch it on by itself."""
    jax.config.update("jax_check_static_indices", False)


def random_index(generator):
    parts, axis = [], 0
    while axis < len(SHAPE) and generator.random() < 0.85:
        size = SHAPE[axis]
        positions = [generator.randrange(-size, size + (generator.random() < 0.3)) for _ in range(2)]
        mask = [place in (0, size - 1) for place in range(size)]
        options = [positions[0], positions, range(2), mask, [positions, positions], torch.tensor(positions), None]
        options += [torch.tensor(mask), torch.tensor(positions[0]), slice(None), slice(None), slice(1, None)]
        parts.append(generator.choice(options if any(part is ... for part in parts) or axis != 1 else [*options, ...]))
        axis += parts[-1] is not None
        if parts[-1] is ...:
            axis = len(SHAPE) - 1
    return parts[0] if len(parts) == 1 else tuple(parts)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_random_indices_read_and_write_as_in_pytorch():
    generator, original = random.Random(0), torch.arange(72.0).reshape(SHAPE)
    refused = 0
    for _ in range(40):
        index = random_index(generator)
        select = support.at(to_jax(original)).__getitem__
        try:
            read = original[index]
        except IndexError:
            refused += 1
            with pytest.raises(IndexError):
                select(to_jax(index))
            continue
        filled, doubled = original.clone(), original.clone()
        filled[index] = -1
        doubled[index] += read

        def ours(index=index, read=read, select=select):
            selection = select(jax.tree.map(lambda leaf: leaf.numpy() if torch.is_tensor(leaf) else leaf, index))
            return [selection.get(), selection.set(-1), selection.update("+=", read.numpy())]

        assert_same(as_arrays(jax.jit(ours)()), as_arrays([read, filled, doubled]), str(index))
    assert 0 < refused < 20


def test_repeated_indices_do_not_accumulate_and_values_take_the_dtype():
    check_function("""
        twice = torch.tensor([1, 1, 2])
        v[twice] += 1
        v[twice] *= 2
        m[:, twice] -= m[:, :3].sum()
        k[twice] //= 2
        k[:2] = v[:2] * 3
        big = torch.tensor([2**24 + 1, 0])
        big[1:] = v[:1]
        b[0] = 2
        x[0] = y[None, 1]
        return v, m, k, big, b, x
    """)


def test_every_value_written_to_one_place_gets_its_gradient():
    gradient = jax.grad(lambda values: support.at(jnp.zeros(3))[jnp.array([1, 1])].set(values).sum())(jnp.ones(2))
    assert gradient.tolist() == [1, 1]


def migrated(body, *example):
    """With what one call showed, and with nothing observed."""
    snippet = Snippet(f"def f(x: torch.Tensor, i):\n    {body}\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        snippet.torch["f"](*example)
    unobserved = {}
    exec(rewrite(snippet.source), unobserved)
    return snippet.migrated()["f"], unobserved["f"]


@pytest.mark.parametrize("body", ["return x[i]", "x[i] = 7; return x", "x[i] += 1; return x"])
@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_gives_no_plausible_number(body, bad):
    for function in migrated(body, torch.ones(3), torch.tensor([0, 1])):
        assert np.isnan(jax.jit(function)(jnp.ones(3), jnp.array([0, bad]))).any()
    for function in migrated(body, torch.ones(3, dtype=torch.long), torch.tensor([0, 1])):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"index {bad} is out of bounds"):
            np.asarray(jax.jit(function)(jnp.ones(3, int), jnp.array([0, bad])))
    for function in migrated(body, torch.ones(3), 1):
        with pytest.raises(IndexError):
            jax.jit(function, static_argnums=1)(jnp.ones(3), bad)


def test_a_mask_may_cover_fewer_axes_than_in_the_example():
    square = torch.arange(4.0).reshape(2, 2)
    for function in migrated("x[i] = -1; return x", square.clone(), square > 1):
        assert jax.jit(function)(to_jax(square), jnp.array([True, False])).tolist() == [[-1, -1], [2, 3]]


def test_lists_index_code_that_never_ran():
    namespace = {}
    exec(
        rewrite(HEADER + "def f(rows, ids):\n    return rows[list(ids)], rows[:, range(2)], rows[[True, False]]"),
        namespace,
    )
    for library in (jnp, np):
        picked = namespace["f"](library.arange(6).reshape(2, 3), (1,))
        assert [part.tolist() for part in picked] == [[[3, 4, 5]], [[0, 1], [3, 4]], [[0, 1, 2]]]


def test_ordinary_subscripts_stay_as_they_are():
    code = check_function("x[x < 0] = 0\ny[:, 0] = 1\nreturn x[:, -1], y[0, 1:], m[k]")
    assert "support" not in code
    assert "jax.config" not in code


def test_a_list_from_the_caller_reorders_a_tensor_of_unknown_type():
    namespace = {}
    exec(rewrite(HEADER + "def f(cache, rows):\n    return cache['keys'][rows].detach()\n"), namespace)
    assert namespace["f"]({"keys": jnp.array([5.0, 6.0])}, [1, 1]).tolist() == [6, 6]
