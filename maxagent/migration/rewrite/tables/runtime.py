"""Devices, compilers and other switches of PyTorch's that JAX does without."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Rename, Row, Rule

RUNTIME: list[Row] = [
    Rule("torch.device", "*type", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("torch.get_default_device", "", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("Tensor.get_device", "input", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("torch.cuda.current_device", "", "0", returns=tag.INT),
    Rule("torch.cuda.is_available", "", "jax.default_backend() == 'gpu'", returns=tag.INT),
    Rule("torch.cuda.device_count torch.accelerator.device_count", "", "jax.device_count()", returns=tag.INT),
    Rule(
        "torch.jit.is_scripting torch.jit.is_tracing torch.onnx.is_in_onnx_export "
        "torch.compiler.is_compiling torch._C._get_tracing_state torch.backends.mps.is_available "
        "torch.distributed.is_available torch.distributed.is_initialized torch.compiler.is_exporting",
        "*device_type",
        "False",
        returns=tag.INT,
    ),
    Rule(
        "torch.cuda.synchronize torch.cuda.empty_cache torch.cuda.manual_seed torch.cuda.manual_seed_all "
        "torch.cuda.set_device torch.set_num_threads torch.set_printoptions torch._C._log_api_usage_once "
        "torchvision.utils._log_api_usage_once torch.accelerator.set_device_index",
        "*args",
        "None",
        returns=tag.NONE,
    ),
    Rule("torch.jit.script torch.compile", "model", "model", returns=tag.OTHER),
    Rule(
        "torch._assert torch._check",
        "cond, message=''",
        "support.require(cond, message, AssertionError)",
        returns=tag.NONE,
    ),
    Rule("torch.jit.annotate", "the_type, the_value", "the_value"),
    Rename("torch.utils.checkpoint.checkpoint", "checkpoint"),
    *(
        Rename(f"torch.utils._pytree.{name}", name, returns=tag.OTHER)
        for name in ("tree_flatten", "tree_unflatten", "tree_map")
    ),
]
