"""Hooks, gradient modes that are chosen at run time, and questions about the device."""

import jax
import pytest
import torch
from parity import (
    HEADER,
    Snippet,
    as_arrays,
    assert_same,
    check_function,
    check_model,
    rewrite,
    standard_inputs,
    to_jax,
)

X = standard_inputs()["x"]

RECORDER = """
    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
            self.seen, self.handles = [], []
            {early}
        def _keep(self, module, args, output):
            self.seen.append(output.clone())
        def attach(self):
            self.handles = [self.net[index].register_forward_hook({hook}) for index in (0, 1)]
        def forward(self, x):
            self.seen.clear()
            if not self.handles:
                self.attach()
            return self.net(x), torch.stack(self.seen)
    def build():
        return Recorder()
"""


@pytest.mark.parametrize("early", ["", "self.attach()"])
@pytest.mark.parametrize("hook", ["self._keep", "lambda _, args, output: self.seen.append(output)"])
def test_a_hook_that_records_on_its_owner_works_under_jit(early, hook):
    check_model(RECORDER.format(early=early, hook=hook), X)


def test_a_hook_runs_once_and_only_on_its_own_module():
    source = """
        class Base(nn.Module):
            def forward(self, x):
                return self._identity(x) + 1
            def _identity(self, x):
                return x
        class Derived(Base):
            def forward(self, x):
                return super().forward(x) * 2
        def build():
            layers = nn.Sequential(Base(), Derived(), Derived(), Base())
            for layer in layers[:2]:
                layer.register_forward_hook(lambda module, args, output: output * 3)
            return layers
    """
    check_model(source, X)


def test_hooks_keep_their_order_see_keywords_and_come_off():
    check_function("""
        layer = nn.Identity()
        layer.register_forward_hook(lambda module, args, output: output + 1)
        layer.register_forward_hook(lambda module, args, output: output * 3, prepend=True)
        with layer.register_forward_pre_hook(lambda module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True):
            first = layer(x)
        handle = layer.register_forward_hook(lambda module, args, kwargs, output: output * args[0], with_kwargs=True)
        second = layer(x)
        handle.remove()
        return first, second, layer(x)
    """)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "opening",
    [
        "context = torch.no_grad if frozen else contextlib.nullcontext\n    with context():",
        "with torch.no_grad() if frozen else torch.enable_grad():",
        "with torch.set_grad_enabled(not frozen):",
        "with torch.inference_mode(mode=frozen):",
        "with torch.no_grad(), torch.set_grad_enabled(not frozen):",
        "with torch.set_grad_enabled(not frozen), torch.enable_grad():",
    ],
)
def test_a_gradient_mode_that_is_chosen_at_run_time_is_followed(opening, frozen):
    snippet = Snippet(
        f"import contextlib\ndef f(x, frozen):\n    {opening}\n        y = x.sin()\n    return (x + y).sum()\n"
    )
    snippet.torch["f"](X, False)  # Only one of the modes is observed.
    function = snippet.migrated()["f"]
    x = X.clone().requires_grad_()
    [expected] = torch.autograd.grad(snippet.torch["f"](x, frozen), x)
    assert "TODO" not in snippet.code, snippet.code
    assert_same(as_arrays(jax.grad(function)(to_jax(X), frozen)), as_arrays(expected), snippet.code)


def test_the_innermost_gradient_mode_governs_all_that_is_kept():
    snippet = Snippet("""
        def f(x):
            kept = []
            with torch.no_grad():
                kept.append(x.exp())
                named: torch.Tensor = x.cos()
                with torch.enable_grad():
                    kept.append(x.sin())
                    again = x.tanh()
            return (torch.stack(kept) + named + again).sum()
    """)
    x = X.clone().requires_grad_()
    [expected] = torch.autograd.grad(snippet.torch["f"](x), x)
    assert_same(as_arrays(jax.grad(snippet.migrated()["f"])(to_jax(X))), as_arrays(expected), snippet.code)


def test_a_gradient_mode_that_leaves_its_function_is_marked():
    assert "TODO(migration)" in rewrite(HEADER + "def f(frozen):\n    return torch.no_grad if frozen else None\n")


def test_a_script_needs_no_global_gradient_mode():
    assert "grad_enabled" not in rewrite(HEADER + "torch.set_grad_enabled(False)\nprint(torch.ones(1))\n")


def test_a_device_is_compared_by_its_kind():
    check_function("""
        tests = x.device == torch.device("cpu"), x.device != torch.device("cpu"), torch.device("cuda:0") == x.device
        return torch.tensor(tests)
    """)


def test_the_values_of_what_may_be_a_dictionary_are_left_alone():
    assert "list(table.values())" in rewrite(
        HEADER + "def f(x, table):\n    return torch.stack(list(table.values()))\n"
    )


def test_a_module_that_is_moved_to_a_tensor_takes_its_dtype():
    check_function("return torch.tensor(nn.LayerNorm(4).to(x.half()).weight.element_size())")
