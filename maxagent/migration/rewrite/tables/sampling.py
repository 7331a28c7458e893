"""Random tensors, and the initialisers of `torch.nn.init`."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import has_dtype
from maxagent.migration.rewrite.tables.rule import CallFacts, Condition, Rename, Row, Rule

_DISTRIBUTIONS = {name: name.lower() for name in "Bernoulli Beta Categorical Gamma Independent Normal Uniform".split()}
_DISTRIBUTIONS["OneHotCategorical"] = "one_hot_categorical"


def _is_real(call: CallFacts) -> bool:
    """Return whether the input is not complex. JAX draws no uniform complex numbers."""
    return not call.has_tag("input", f"{tag.ELEMENT_TYPE}complex64", f"{tag.ELEMENT_TYPE}complex128")


def _random_floats(name: str, method: str, like_when: Condition | None = None) -> list[Row]:
    """Return the rows for `torch.NAME` and `torch.NAME_like`, which are `rngs.METHOD` in NNX."""
    return [
        Rule(f"torch.{name}", "*size, dtype=...", f"rngs.{method}(size, dtype=dtype)"),
        Rule(f"torch.{name}_like", "input, *, dtype", f"rngs.{method}(input.shape, dtype)", when=has_dtype),
        Rule(f"torch.{name}_like", "input, *, dtype", f"rngs.{method}(input.shape, dtype or input.dtype)"),
        Rule(f"torch.{name}_like", "input", f"rngs.{method}(input.shape, input.dtype)", when=like_when),
    ]


RANDOM: list[Row] = [
    *_random_floats("randn", "normal"),
    *_random_floats("rand", "uniform", like_when=_is_real),
    Rule("torch.randint", "high, size", "rngs.randint(size, 0, high)"),
    Rule("torch.randint", "low, high, size", "rngs.randint(size, low, high)"),
    Rule("torch.randint", "high, size, *, dtype", "rngs.randint(size, 0, high).astype(dtype or int)"),
    Rule("torch.randint", "low, high, size, *, dtype", "rngs.randint(size, low, high).astype(dtype or int)"),
    Rule("torch.randperm", "n", "rngs.permutation(n)"),
    Rule("torch.randperm", "n, *, dtype", "rngs.permutation(n).astype(dtype or int)"),
    Rule("torch.normal", "mean=0.0, std=1.0, size=...", "support.normal(mean, std, size, rngs=rngs)"),
    Rule("Tensor.bernoulli_", "input, p=0.5", "rngs.bernoulli(p, input.shape).astype(input.dtype)"),
    Rule("bernoulli", "input", "rngs.bernoulli(input).astype(input.dtype)"),
    Rule(
        "multinomial",
        "input, num_samples, replacement=...",
        "support.multinomial(input, num_samples, replacement, rngs=rngs)",
    ),
    Rule(
        "Tensor.normal_",
        "input, mean=..., std=...",
        "support.init_normal(input, mean=mean, std=std, rngs=rngs)",
        writes_variable=True,
    ),
    Rule(
        "Tensor.uniform_",
        "input, a=..., to=...",
        "support.init_uniform(input, a, b=to, rngs=rngs)",
        writes_variable=True,
    ),
    Rule("Tensor.exponential_", "input, lambd=1", "rngs.exponential(input.shape, input.dtype) / lambd"),
    Rule("Tensor.random_", "input, to", "rngs.randint(input.shape, 0, to).astype(input.dtype)"),
    Rule("Tensor.random_", "input, start, to", "rngs.randint(input.shape, start, to).astype(input.dtype)"),
    *(
        Rename(f"torch.distributions.{name} torch.distributions.{module}.{name}", name, returns=tag.OTHER)
        for name, module in _DISTRIBUTIONS.items()
    ),
    Rename("torch.distributions.kl_divergence torch.distributions.kl.kl_divergence", "kl_divergence"),
    # A statement that seeds rebinds the stream; see `handlers/statements.py`.
    Rule("torch.manual_seed torch.random.manual_seed", "seed", "(rngs := nnx.Rngs(seed))", returns=tag.OTHER),
]

INITIALISERS: list[Row] = [
    *(
        Rename(f"init.{name}_ init.{name}", f"init_{name}", writes_variable=True)
        for name in (
            "constant zeros ones eye dirac uniform normal trunc_normal orthogonal xavier_uniform xavier_normal "
            "kaiming_uniform kaiming_normal"
        ).split()
    ),
    Rename("timm.layers.trunc_normal_ timm.models.layers.trunc_normal_", "init_trunc_normal", writes_variable=True),
    Rename("init.calculate_gain", "calculate_gain", returns=tag.FLOAT),
    Rename("init._calculate_fan_in_and_fan_out", "fans", returns=tag.SEQUENCE),
    Rename("init._calculate_correct_fan", "fan", returns=tag.INT),
]
