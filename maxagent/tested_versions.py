"""The releases that maxagent is tested with, of the libraries whose internals it depends on.

Even a patch release of JAX changes its jaxprs and private modules, and Flax follows JAX closely. A test holds
`pyproject.toml` to this table.
"""

TESTED_VERSIONS = {"jax": "0.10.2", "jaxlib": "0.10.2", "flax": "0.12.8", "flydsl": "0.5.0", "ray": "2.61.0"}
REQUIREMENTS_FILE = "requirements-jax.txt"


def requirements_text(packages: list[str]) -> str:
    """The content of a `REQUIREMENTS_FILE`, with each package of the table held to its release."""
    lines = (f"{name}=={TESTED_VERSIONS[name]}" if name in TESTED_VERSIONS else name for name in sorted(packages))
    return "".join(f"{line}\n" for line in lines)
