"""Supervised fine-tuning with Tunix. To resume a run, repeat its command.

Each line of the data is one of these:

    {"prompt": ..., "completion": ...}   the loss is on the completion
    {"messages": [...]}                  the loss is on the last message
    {"text": ...}                        the loss is on all of it
"""

from typing import Any

import jax
import numpy as np
from tunix import PeftTrainer, TrainingConfig
from tunix.sft.utils import build_positions_from_mask, make_causal_attn_mask
from tunix_recipe import data, options
from tunix_recipe.data import PAD
from tunix_recipe.run import RecordLosses, Run

Example = tuple[list[int], list[int]]  # The tokens of a prompt and of its completion.


def example_of(row: data.Row, texts: data.Texts) -> tuple[Example, int]:
    if "prompt" not in row and isinstance(row.get("messages"), list):
        row = {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    elif "prompt" not in row and "text" in row:
        row = {"prompt": "", "completion": row["text"]}
    prompt, completion = texts.prompt(row["prompt"]), texts.completion(row["prompt"], row["completion"])
    return (prompt, completion), len(prompt) + len(completion)


def batch_of(examples: list[Example], length: int) -> dict[str, np.ndarray]:
    tokens = data.padded([prompt + completion for prompt, completion in examples], length)
    starts = np.array([[len(prompt)] for prompt, _ in examples])
    return {"input_tokens": tokens, "input_mask": (tokens != PAD) & (np.arange(length) >= starts)}


def model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    is_token = batch["input_tokens"] != PAD
    return batch | {"positions": build_positions_from_mask(is_token), "attention_mask": make_causal_attn_mask(is_token)}


def main() -> None:
    args = options.parser("sft", __doc__, learning_rate=2e-5).parse_args()
    mesh = options.make_mesh(args.mesh, jax.devices(), args.batch_size)
    run = Run(args, mesh)
    examples = data.read(args.data, lambda row: example_of(row, run.texts), args.max_length)
    length = max(len(prompt) + len(completion) for prompt, completion in examples)
    batches = data.batches(examples, args.batch_size, args.steps, args.seed)

    with mesh:
        trainer = PeftTrainer(run.model, run.optimizer, TrainingConfig(**run.start(length)))
        trainer.with_gen_model_input_fn(model_inputs).with_training_hooks(RecordLosses(run))
        run.prepare(trainer)
        trainer.train(batch_of(batch, length) for batch in batches)
    run.export()


if __name__ == "__main__":
    main()
