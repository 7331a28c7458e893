"""Small repositories, as users have them."""

import textwrap

# A package whose workload takes pytrees, and shares a file with its kernel `fast.py`.
LAYERS = {
    "pyproject.toml": "",
    ".env": "KEY=secret",
    "layers/__init__.py": "",
    "layers/state.py": """
        import dataclasses, jax
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Weights:
            scale: jax.Array
            bias: jax.Array | None
            power: int = dataclasses.field(metadata={"static": True})
    """,
    "layers/kernel.py": """
        FACTOR = 2
        def scaled(x, weights):
            return FACTOR * x ** weights.power * weights.scale
    """,
    "layers/task.py": """
        import typing, jax
        from .kernel import scaled
        from layers.state import Weights
        class Pair(typing.NamedTuple):
            x: jax.Array
            shift: jax.Array
            def total(self):
                return self.x + self.shift
        def create_inputs():
            x, shift, scale = jax.random.normal(jax.random.key(0), (3, 8, 128))
            return {"pair": Pair(x, shift), "gain": 3.0}, Weights(scale, None, 1)
        def workload(data, weights):
            return {"out": data["gain"] * scaled(data["pair"].total(), weights)}
    """,
    "layers/fast.py": """
        from . import kernel, state
        def workload(data, weights):
            assert isinstance(weights, state.Weights) and weights.bias is None
            return {"out": kernel.scaled(data["gain"] * data["pair"].total(), weights)}
    """,
}


def write_files(root, files):
    """Write each text, without its indentation and its leading empty line, under its path. Return `root`."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return root
