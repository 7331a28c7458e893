"""Likely values for a parameter, from its name and annotation. Each guess is code, and the first is the likeliest."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

WIDTH, IMAGE, FRAMES, LENGTH, VOCABULARY = 32, 32, 4, 6, 50

# Tried in order, on the lower-case name.
_BY_NAME = (
    (r"drop|^p$|_p$|prob", ["0.1"]),
    (r"^(fn|net|model|module|encoder|transformer|vit|backbone)$", ["torch.nn.Identity()"]),
    (r"^act|activation|nonlin", ["torch.nn.ReLU", "torch.nn.ReLU()", "'relu'"]),
    (r"norm_layer|^norm$", ["torch.nn.BatchNorm2d", "torch.nn.LayerNorm"]),
    (r"eps", ["1e-05"]),
    (r"(frame|time|temporal).*patch|patch.*(frame|time)", ["2"]),
    (r"patch", ["8", "4", "(8, 8)"]),
    (r"(image|img|input)_?(size|res|resolution|height|width)$|resolution", [f"{IMAGE}", "64", f"({IMAGE}, {IMAGE})"]),
    (r"frames", [f"{FRAMES}"]),
    (r"vocab|n_?tokens?$|num_(tokens|embeddings)", [f"{VOCABULARY}"]),
    (r"class|labels|outputs?$", ["10"]),
    (r"seq|len|block_size|context|positions|n_ctx", [f"{IMAGE}"]),
    (r"(dim|d|size)_(head|key|value|k|v)$|head_(dim|size)", ["8"]),
    (r"head", ["4", "(2, 2, 2, 2)", "(2, 2, 2)"]),
    (r"depth|layers?$|blocks|repeats|stages|^n$", ["2", "(1, 1, 1, 1)", "(1, 1, 1)", "(1, 1)"]),
    (r"kernel|^k$|filter_size", ["3"]),
    (r"stride|dilation|groups?$|padding|cardinality", ["1", "2"]),
    (r"window|factor|ratio|mult|expan|reduction|scale|experts|top_?k|rank", ["2", "4", "0.5"]),
    (r"^(in_?)?(channels?|chans|ch|nc)$", [f"{WIDTH}", "3"]),
    (r"mlp|ff|hid|inner|intermediate", ["48", f"{WIDTH}"]),
    (r"^(use|is|has|with)_|bias|causal|affine|residual", ["True", "False"]),
    (
        r"dim|embd|emb|model|features|planes|channels|width|size|filters|^d_|^n_|^c_?(in|out)?$|^(in|out)",
        [f"{WIDTH}", f"({WIDTH},) * 4", f"({WIDTH},) * 3"],
    ),
)
_BY_TYPE = {"bool": ["True", "False"], "float": ["0.1"], "int": ["4", f"{WIDTH}", "1"]}
_ANYTHING = ["4", f"{WIDTH}", "1", "(2, 2)", "None"]


def by_name(name: str) -> list[str]:
    return next((list(values) for pattern, values in _BY_NAME if re.search(pattern, name.lower())), [])


def for_parameter(parameter: inspect.Parameter) -> list[str]:
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    guesses = by_name(parameter.name) + _BY_TYPE.get(annotation, [])
    if annotation in ("bool", "float"):
        guesses = _BY_TYPE[annotation] + guesses
    elif re.search(r"(?i)list|tuple|sequence", annotation):
        guesses.sort(key=lambda guess: not guess.startswith("("))
    return list(dict.fromkeys(guesses or _ANYTHING))


def inputs_for(layers: Iterable[Any], hinted: Iterable[int] = ()) -> Iterator[str]:
    """Shapes that suit a model's first layers, then the usual ones. `hinted` are sizes that errors mentioned."""
    images: list[int] = []
    widths: list[int] = []
    signals: list[int] = []
    for layer in layers:
        if hasattr(layer, "num_embeddings") and not images and not widths:
            yield f"torch.randint(0, {min(layer.num_embeddings, VOCABULARY)}, (2, {LENGTH}))"
        rank = len(getattr(layer, "kernel_size", None) or ()) if hasattr(layer, "in_channels") else 0
        if channels := getattr(layer, "in_channels", None) or getattr(layer, "num_features", None):
            (signals if rank == 1 else images).append(channels)
        elif width := getattr(layer, "in_features", None) or getattr(layer, "input_size", None):
            widths.append(width)
        elif len(getattr(layer, "normalized_shape", ())) == 1:
            widths.append(layer.normalized_shape[0])
    shapes: list[tuple[int, ...]] = [
        (2, channels, IMAGE if channels < 8 else 8, IMAGE if channels < 8 else 8) for channels in images[:1]
    ]
    shapes += [(2, LENGTH, width) for width in widths[:1]] + [(2, channels, IMAGE) for channels in signals[:1]]
    shapes += [(2, 3, IMAGE, IMAGE), (2, LENGTH, WIDTH), (2, WIDTH, 8, 8), (2, 3, FRAMES, IMAGE, IMAGE), (2, 3, IMAGE)]
    shapes += [(2, width) for width in widths[:1] + images[:1]]
    shapes += [(2, channels, size, size) for size in (28, IMAGE, 64, 1, 224) for channels in images[:1] or [3]]
    shapes += [(2, channels, FRAMES, 8, 8) for channels in images[:1]]
    shapes += [shape for size in hinted for shape in ((2, LENGTH, size), (2, size, 8, 8))]
    yield from (f"torch.randn{shape}" for shape in shapes if all(isinstance(size, int) for size in shape))
    yield f"torch.randint(0, 10, (2, {LENGTH}))"
