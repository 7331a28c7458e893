"""Tunix's own sampler, on a mesh of its own, for GRPO."""

from typing import Any

import jax
import nnx_support as support
import numpy as np
from flax import nnx
from tunix.rl import reshard
from tunix.rl.rollout import base_rollout, vanilla_rollout

from .data import PAD


class Rollout(vanilla_rollout.VanillaRollout):
    """Samples from a copy of the model, sharded for its own mesh.

    Tunix's class takes new weights only for a model that holds nothing but parameters, sharded as the trainer's are.
    """

    def __init__(self, rollout_actor: Any, tokenizer: Any, mesh: jax.sharding.Mesh, rollout_config: Any) -> None:
        self._copy = nnx.clone(rollout_actor)
        support.shard(self._copy.model, mesh)
        # The adapter makes its own cache, so only the size counts.
        cache = base_rollout.CacheConfig(rollout_config.kv_cache_size, num_layers=0, num_kv_heads=0, head_dim=0)
        super().__init__(self._copy, tokenizer, cache)

    def generate(self, prompts: list[str], rollout_config: Any, **options: Any) -> Any:
        """Tunix cuts off the token that ended a completion, and the model could then never learn when to stop."""
        output = super().generate(prompts, rollout_config, **options)
        limit = rollout_config.max_tokens_to_generate
        output.tokens = [np.append(tokens, self.eos_id())[:limit] for tokens in output.tokens]
        return output

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        new = nnx.to_pure_dict(params)
        old = nnx.to_pure_dict(nnx.state(self._copy, filter_types or ...))
        with jax.transfer_guard("allow"):  # Between meshes of different shapes, a CPU copies through the host.
            nnx.update(self._copy, reshard.reshard_pytree(new, old))


class SamplerTokenizer:
    """A tokenizer as Tunix's sampler wants it. `prompts` has the tokens of each text that it will be given."""

    def __init__(self, tokenizer: Any, prompts: dict[str, list[int]], end_token: int | None) -> None:
        self._tokenizer, self._prompts, self._end_token = tokenizer, prompts, end_token

    def encode(self, text: str) -> list[int]:
        return self._prompts[text]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def bos_id(self) -> None:
        """None, or the sampler would start every prompt with it, even where the model never saw one."""

    def eos_id(self) -> int:
        return PAD if self._end_token is None else self._end_token

    def pad_id(self) -> int:
        return PAD
