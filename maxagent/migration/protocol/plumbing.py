"""The parts of transformers and timm that are not migrated from their source, and what takes their place.

An excerpt imports these from `NAMESPACE`, a package that does not exist. The rules know its names as they know
PyTorch's, and turn them into the support library's.
"""

import re
from collections.abc import Iterable

NAMESPACE = "maxagent_plumbing"

# The support library has these under the same names.
CLASSES = (
    "PreTrainedModel PreTrainedConfig SubConfigSpec AutoConfig AutoModelClass GenerationMixin ModelOutput "
    "OutputRecorder Cache DynamicCache StaticCache EncoderDecoderCache AttentionInterface LeftOut "
    "GenerationConfig WhisperGenerationMixin UntranslatedGenerationMixin GradientCheckpointingLayer"
).split()
FUNCTIONS = (
    "create_causal_mask create_sliding_window_causal_mask create_bidirectional_mask "
    "create_bidirectional_sliding_window_mask create_recurrent_attention_mask get_logger require load_timm_weights"
).split()
DECORATORS = (
    "can_return_tuple merge_with_config_defaults capture_outputs deprecate_kwarg use_experts_implementation "
    "as_validated_field"
).split()
TABLES = ["ALL_ATTENTION_FUNCTIONS", "CHECKPOINT_CONVERSIONS", "REVERSE_CONVERSIONS", "LANGUAGE_CODES"]
# They write documentation, check types, or swap in another device's kernels.
_DROPPED_DECORATORS = re.compile(
    r"auto_docstring|add_(start|end|code_sample)_docstrings\w*|replace_return_docstrings|strict|requires|"
    r"use_kernel\w+|force_accelerate_hooks|compile_compatible_method_lru_cache|maybe_autocast|register_notrace_\w+"
)
# The support library or the rules know these under another name.
_RENAMED = {
    "PretrainedConfig": "PreTrainedConfig",
    "torch_compilable_check": "require",
    "load_pretrained": "load_timm_weights",
    **dict.fromkeys(("Unpack", "TransformersKwargs", "FlashAttentionKwargs", "RopeParameters"), "annotation"),
    **dict.fromkeys(("is_torch_available", "is_torch_greater_or_equal"), "always"),
}
# Questions about the installation or about a compiler, to which the answer is always no.
_NEVER_TRUE = re.compile(r"is_\w+_(available|enabled|requested|compiling|exporting|module)|is_tracing")
_REPLACED_MODULES = {"transformers.initialization": "torch.nn.init", "transformers.utils.logging": NAMESPACE}
# What prepares inputs or runs a job is no part of a model, and goes on coming from the library itself.
_STAYS = re.compile(
    r"transformers\.(.*\b(tokenization|(\w+_)?processing|feature_extraction)_|trainer|training_args|pipelines|data\b)|"
    r"timm\.(optim|scheduler|data\.(?!constants))|torchvision\.(transforms|datasets|io|utils)\b"
)
# Registering a model reads this table of its file, which has an entry for each function.
COMPANION_TABLES = {"register_model": "default_cfgs"}

# These draw random numbers and so take `rngs`, though the rules cannot see their source.
DRAWING_METHODS = frozenset({"post_init", "init_weights", "_init_weights", "resize_token_embeddings"})
DRAWING_FACTORIES = frozenset({"from_config", "_from_config", "from_pretrained"})
DRAWING_FUNCTIONS = frozenset({"sdpa_attention_forward"})


def migrated_name(dotted: str) -> str:
    """A module's name in the excerpt. It differs, so that the library's tokenizers can be imported beside it."""
    package, dot, rest = dotted.partition(".")
    return f"{package}_jax{dot}{rest}"


def pointed_at_excerpts(source: str, packages: Iterable[str]) -> str:
    """Make a file import the excerpts. It is for examples that come after a migration, and can use only those."""
    for name in packages:
        excerpt = migrated_name(name)
        source = re.sub(rf"(?m)^(\s*from ){name}\b", rf"\1{excerpt}", source)
        source = re.sub(rf"(?m)^(\s*import ){name}\b(?!\.| as)", rf"\1{excerpt} as {name}", source)
    return source


def replacement(module: str, name: str) -> tuple[str, str] | None:
    """The module and the name to import in place of these, or None if the source is to be migrated.

    An empty `name` means the module itself.
    """
    package = module.partition(".")[0]
    if not name and module in _REPLACED_MODULES:
        return _REPLACED_MODULES[module], ""
    if package == "transformers" and name.endswith("GenerationMixin"):
        return NAMESPACE, name if name in CLASSES else "UntranslatedGenerationMixin"
    if stays_in_the_library(module) and name not in _RENAMED:
        return module, name
    if package == "timm" and name == "trunc_normal_":
        return "timm.layers", name
    is_of_one_model = re.search(r"\.models\.(?!auto|_)", module)
    if package not in ("transformers", "timm", "huggingface_hub") or is_of_one_model:
        return None
    if _DROPPED_DECORATORS.fullmatch(name):
        return NAMESPACE, "no_effect"
    if name in _RENAMED:
        return NAMESPACE, _RENAMED[name]
    if package != "timm" and name in (*CLASSES, *FUNCTIONS, *DECORATORS, *TABLES):
        return NAMESPACE, name
    if package == "transformers" and _NEVER_TRUE.fullmatch(name):
        return NAMESPACE, "never"
    return None


def is_never_used(user: str, imported: str) -> bool:
    """Whether a module imports this package only after one of the questions to which the answer is always no."""
    return user.startswith("transformers.") and imported == "deepspeed"


def stays_in_the_library(module: str) -> bool:
    """Whether a module is no part of a model, so that migrated code goes on importing it from the library."""
    return bool(_STAYS.match(module))
