"""Likely arguments for a model's constructor and its `forward`. Each guess is code, and the first is the likeliest."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# Small sizes that fit one another: of features, an image's side, a video, a sequence and a vocabulary.
WIDTH, IMAGE, FRAMES, LENGTH, VOCABULARY = 32, 32, 4, 6, 50

# Tried in order, on the lower-case name.
_BY_NAME = (
    (r"drop|^p$|_p$|prob", ["0.1"]),
    (r"^(fn|net|model|module|encoder|transformer|vit|backbone)$", ["torch.nn.Identity()"]),
    (r"^act(_|$)|activation|nonlin", ["torch.nn.ReLU", "torch.nn.ReLU()", "'relu'"]),
    (r"norm_layer|^norm$", ["torch.nn.BatchNorm2d", "torch.nn.LayerNorm"]),
    (r"idx$|index$", ["0"]),
    (r"(num|n)_(fields|steps|timesteps)$", [f"{LENGTH}"]),
    (r"eps", ["1e-05"]),
    (r"(frame|time|temporal).*patch|patch.*(frame|time)", ["2"]),
    (r"patch", ["8", "4", "(8, 8)"]),
    (r"(image|img|input)_?(size|res|resolution|height|width)$|resolution", [f"{IMAGE}", "64", f"({IMAGE}, {IMAGE})"]),
    (r"frames", [f"{FRAMES}"]),
    (r"vocab|n_?tokens?$|num_(tokens|embeddings)", [f"{VOCABULARY}"]),
    (r"class|labels|outputs?$", ["10"]),
    (r"seq|len|block_size|context|positions|_ctx", [f"{IMAGE}"]),
    (r"(dim|d|size)_(head|key|value|k|v)$|head_(dim|size)", ["8"]),
    (r"head", ["4", "(2, 2, 2, 2)", "(2, 2, 2)"]),
    (r"depth|layers?$|blocks|repeats|stages|^n$", ["2", "(1, 1, 1, 1)", "(1, 1, 1)", "(1, 1)"]),
    (r"kernel|^k$|filter_size|bits$", ["3"]),
    (r"stride|dilation|groups?$|padding|cardinality", ["1", "2"]),
    (r"window|factor|ratio|mult|expan|reduction|scale|experts|top_?k|rank", ["2", "4", "0.5"]),
    (r"^(in_?)?(channels?|chans|ch|nc)$", [f"{WIDTH}", "3"]),
    (r"mlp|ff|hid|inner|intermediate", ["48", f"{WIDTH}"]),
    (r"^(use|is|has|with)_|^(?!num_|n_).*(bias|causal|affine|residual)", ["True", "False"]),
    (
        r"dim|embd|emb|model|features|planes|channels|width|size|filters|^d_|^n_|^c_?(in|out)?$|^(in|out)",
        [f"{WIDTH}", f"({WIDTH},) * 4", f"({WIDTH},) * 3"],
    ),
)
_LISTS_SEVERAL = re.compile(r"^(?!num_|n_).*(_dims|sizes|widths|dropouts|rates|_list)$")
_BY_TYPE = {"bool": ["True", "False"], "float": ["0.1"], "int": ["4", f"{WIDTH}", "1"]}
_SOME_TOKENS = f"torch.randint(0, 10, (2, {LENGTH}))"
_ANYTHING = ["4", f"{WIDTH}", "1", "(2, 2)", "None"]


def for_name(name: str) -> list[str]:
    """Guesses from a constructor parameter's name alone. There may be none."""
    return next((list(values) for pattern, values in _BY_NAME if re.search(pattern, name.lower())), [])


def for_parameter(parameter: inspect.Parameter) -> list[str]:
    """Guesses from a constructor parameter's name and annotation. There is always at least one."""
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    guesses = for_name(parameter.name) + _BY_TYPE.get(annotation, [])
    if guesses and _LISTS_SEVERAL.search(parameter.name.lower()):
        item = guesses[0].lstrip("(").partition(",")[0]
        guesses = [f"({item},) * {LENGTH}", f"({item},) * 3", *guesses]
    if annotation in ("bool", "float"):
        guesses = _BY_TYPE[annotation] + guesses
    elif re.search(r"(?i)list|tuple|sequence", annotation):
        guesses.sort(key=lambda guess: not guess.startswith("("))  # Tuples first.
    return list(dict.fromkeys(guesses or _ANYTHING))


def names_a_configuration(name: str) -> bool:
    return re.search("config|cfg|args|params|opt", name) is not None


def names_a_layer_class(name: str) -> bool:
    """Whether the parameter is like a ResNet's `block`, and unlike `block_size` or `num_blocks`."""
    return bool(re.search("block|layer_?(type|cls|class)", name)) and not re.search(
        "size|num|blocks|repeat|depth|dim|idx|index", name
    )


@dataclass
class _InputSizes:
    """What a model's layers take, in their order."""

    vocabularies: list[int] = field(default_factory=list)  # Of the embeddings that come before any other layer.
    image_channels: list[int] = field(default_factory=list)
    signal_channels: list[int] = field(default_factory=list)  # Of one-dimensional convolutions.
    widths: list[int] = field(default_factory=list)

    def add(self, layer: Any) -> None:
        if hasattr(layer, "num_embeddings") and not self.image_channels and not self.widths:
            self.vocabularies.append(layer.num_embeddings)
        kernel_size = getattr(layer, "kernel_size", None) if hasattr(layer, "in_channels") else None
        channels = getattr(layer, "in_channels", None) or getattr(layer, "num_features", None)
        width = getattr(layer, "in_features", None) or getattr(layer, "input_size", None)
        if channels and isinstance(kernel_size, tuple | list) and len(kernel_size) == 1:
            self.signal_channels.append(channels)
        elif channels:
            self.image_channels.append(channels)
        elif width:
            self.widths.append(width)
        elif len(getattr(layer, "normalized_shape", ())) == 1:
            self.widths.append(layer.normalized_shape[0])


def first_inputs(layers: Iterable[Any], hinted_sizes: Iterable[int] = (), sides: Iterable[int] = ()) -> Iterator[str]:
    """Guesses at the first argument of `forward`: what suits the first `layers`, and then the usual shapes.

    `hinted_sizes` are those that the errors from earlier guesses asked for, and `sides` those of images that the
    constructor names.
    """
    sizes = _InputSizes()
    for layer in layers:
        sizes.add(layer)
    for vocabulary in sizes.vocabularies:
        yield f"torch.randint(0, {min(vocabulary, VOCABULARY)}, (2, {LENGTH}))"
    images = [(2, channels, side, side) for side in sides for channels in sizes.image_channels[:1] or [3]]
    for shape in (*images, *_float_shapes(sizes, hinted_sizes)):
        if all(isinstance(size, int) for size in shape):
            yield f"torch.randn{shape}"
    yield _SOME_TOKENS


def _float_shapes(sizes: _InputSizes, hinted_sizes: Iterable[int]) -> list[tuple[int, ...]]:
    """Shapes with a batch of two, the likeliest first."""
    image_channels, signal_channels, widths = sizes.image_channels[:1], sizes.signal_channels[:1], sizes.widths[:1]
    shapes: list[tuple[int, ...]] = []
    for channels in image_channels:
        side = IMAGE if channels < 8 else 8  # With many channels it is a feature map, not a picture.
        shapes.append((2, channels, side, side))
    shapes += [(2, LENGTH, width) for width in widths]
    shapes += [(2, channels, length) for length in (IMAGE, 2 * IMAGE) for channels in signal_channels]
    shapes += [(2, 3, IMAGE, IMAGE), (2, LENGTH, WIDTH), (2, WIDTH, 8, 8), (2, 3, FRAMES, IMAGE, IMAGE), (2, 3, IMAGE)]
    shapes += [(2, width) for width in widths + image_channels]
    shapes += [(2, IMAGE, IMAGE, 3), (2, 1, 4 * IMAGE), (2, WIDTH)]  # Channels last, a waveform, and plain features.
    shapes += [(2, channels, side, side) for side in (28, IMAGE, 64, 1, 224) for channels in image_channels or [3]]
    shapes += [(2, channels, FRAMES, 8, 8) for channels in image_channels]
    for size in hinted_sizes:
        shapes += [(2, LENGTH, size), (2, size, 8, 8)]
    return shapes


def for_other_input(parameter: inspect.Parameter, first_input: str) -> list[str]:
    """Guesses at a later argument of `forward`, given the guess at the first."""
    if "mask" in parameter.name:
        return ["None"]
    if re.search("label|target|^y$", parameter.name):
        return [first_input, "torch.randint(0, 2, (2,))"]
    if parameter.annotation in (int, "int") or re.fullmatch("[hw]|height|width|size|start_pos|step", parameter.name):
        return ["2", "0"]
    if re.match("adj", parameter.name):  # A graph's adjacency, among the rows of the first input.
        return ["torch.rand(2, 2)", first_input]
    if re.search("tokens$|ids$", parameter.name):
        return [_SOME_TOKENS, first_input]
    if first_input.startswith("torch.randint"):  # After tokens, a decoder takes what its encoder gave.
        return [first_input, f"torch.randn(2, {LENGTH}, {WIDTH})", "None"]
    return [first_input, "None"]
