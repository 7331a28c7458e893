"""Layers, and the methods of `nn.Module`."""

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Rename, Row, Rule

# A layer needs no row of its own. Each class of the support library stands for PyTorch's layer of the same name.
LAYERS: list[Row] = [Rename(f"nn.{name}", name, returns=tag.MODULE) for name in sorted(support_library.layer_names())]

# Methods of modules. Those not listed here, such as `parameters` and `train`, are on the support library's `Module`.
MODULE_METHODS: list[Row] = [
    Rule("Module.add_module Module.register_module", "input, name, module", "setattr(input, name, module)"),
    Rule("Module.register_parameter", "input, name, param", "setattr(input, name, param)"),
    *(
        Rule(
            f"Module.{name}",
            "input, hook, *, prepend=..., with_kwargs=...",
            f"support.{name}(input, hook, prepend=prepend, with_kwargs=with_kwargs)",
        )
        for name in ("register_forward_hook", "register_forward_pre_hook")
    ),
    Rule("Module._register_load_state_dict_pre_hook", "input, hook", "setattr(input, 'before_loading', hook)"),
    Rule("Module.get_submodule", "input, target", "dict(input.named_modules())[target]"),
    Rule("Module.requires_grad_", "input, requires_grad=...", "support.set_trainable(input, requires_grad)"),
    Rule(
        "Module.to",
        "input, dtype",
        "support.cast_module(input, dtype)",
        when=lambda call: call.has_tag("dtype", tag.DTYPE),
    ),
    Rule(
        "Module.to",
        "input, tensor",
        "support.cast_module(input, tensor.dtype)",
        when=lambda call: call.has_tag("tensor", tag.TENSOR),
    ),
    Rule("Module.to Module.cuda", "input, device=None", "input"),
    Rule("Module.to", "input, device=None, dtype=None", "support.cast_module(input, dtype)"),
    Rule("Module.cpu Module.share_memory", "input", "input"),
    Rule("Module.float", "input", "support.cast_module(input, jnp.float32)"),
    Rule("Module.double", "input", "support.cast_module(input, support.float64)"),
    Rule("Module.half", "input", "support.cast_module(input, jnp.float16)"),
    Rule("Module.bfloat16", "input", "support.cast_module(input, jnp.bfloat16)"),
]
