"""GRPO with Tunix, which trains on one mesh and samples on another. To resume a run, repeat its command.

Each line of the data is {"prompt": ..., "answer": ...}. Put your own task in `reward`, which gets the whole row.
"""

import argparse
import difflib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from tunix import ClusterConfig, GRPOConfig, GRPOLearner, RLCluster, RLTrainingConfig, Role, RolloutConfig
from tunix_recipe import data, options
from tunix_recipe.run import Run
from tunix_recipe.sampler import Rollout, SamplerTokenizer

REWARD_KEYS = ("answer",)  # What `reward` reads of a row. Each row is checked for these before training.


def reward(completion: str, row: data.Row) -> float:
    """How like the answer a completion is, from 0 to 1."""
    return difflib.SequenceMatcher(None, completion.strip(), str(row["answer"]).strip(), autojunk=False).ratio()


def rewards(completions: list[str], rows: list[data.Row], **others: Any) -> list[float]:
    return [reward(completion, row) for completion, row in zip(completions, rows, strict=True)]


def parse_options() -> argparse.Namespace:
    parser = options.parser("grpo", __doc__, learning_rate=1e-6)
    add = parser.add_argument
    add("--sampler-mesh", type=options.mesh_sizes, help="on the devices that --mesh leaves (default: half for each)")
    add("--generations", type=options.positive, default=8, help="completions of each prompt (%(default)s)")
    add("--new-tokens", type=options.positive, default=64, help="the most in a completion (%(default)s)")
    add("--temperature", type=options.not_negative, default=1.0, help="of sampling (%(default)s)")
    add("--beta", type=options.not_negative, default=0.04, help="the weight of the KL penalty (%(default)s)")
    args = parser.parse_args()
    if args.generations < 2 or not args.temperature:
        parser.error("GRPO compares completions, so it needs --generations of 2 or more and a --temperature above 0")
    return args


def main() -> None:
    args = parse_options()
    devices, completions = jax.devices(), args.batch_size * args.generations
    mesh = options.make_mesh(args.mesh or {"fsdp": max(len(devices) // 2, 1)}, devices, completions)
    # If training takes every device, sampling takes turns with it.
    sampler_mesh = options.make_mesh(args.sampler_mesh, devices[mesh.size :] or devices, completions)
    run = Run(args, mesh)

    prompts: dict[str, list[int]] = {}

    def example_of(row: data.Row) -> tuple[tuple[str, data.Row], int]:
        if missing := [key for key in REWARD_KEYS if row.get(key) is None]:
            raise ValueError(f"it has no {missing[0]!r}, which REWARD_KEYS in this script asks for")
        text = run.texts.prompt_text(row["prompt"])
        prompts[text] = run.texts.prompt(row["prompt"])
        if not prompts[text]:
            raise ValueError("the prompt is empty")
        return (text, row), len(prompts[text]) + args.new_tokens

    examples = data.read(args.data, example_of, args.max_length)
    prompt_length = max(len(prompts[text]) for text, _ in examples)
    _, first_row = examples[0]
    sampling = RolloutConfig(
        max_prompt_length=prompt_length,
        max_tokens_to_generate=args.new_tokens,
        kv_cache_size=prompt_length + args.new_tokens,
        temperature=args.temperature,
    )
    cluster = RLCluster(
        actor=run.model,
        reference=run.reference,
        tokenizer=SamplerTokenizer(run.texts.tokenizer, prompts, run.texts.end_token(first_row["prompt"])),
        cluster_config=ClusterConfig(
            role_to_mesh={Role.ACTOR: mesh, Role.REFERENCE: mesh, Role.ROLLOUT: sampler_mesh},
            rollout_engine=Rollout,
            rollout_config=sampling,
            training_config=RLTrainingConfig(actor_optimizer=run.optimizer, **run.start(sampling.kv_cache_size)),
        ),
    )
    trainer = cluster.actor_trainer
    cluster.sync_weights()  # The sampler was copied before a checkpoint was restored.

    def batches() -> Iterator[dict[str, np.ndarray]]:
        for step, batch in enumerate(data.batches(examples, args.batch_size, args.steps, args.seed)):
            sampling.seed = hash((args.seed, step)) % 2**31  # Tunix would draw the same noise in every step.
            texts, rows = zip(*batch, strict=True)
            yield {"prompts": np.array(texts, object), "rows": np.array(rows, object)}

    def record(rewards: np.ndarray, **others: Any) -> dict[str, Any]:
        run.record(trainer.train_steps + 1, "reward", float(rewards.mean()))
        return {}

    # The default estimate of the KL divergence has no gradient on average.
    algorithm = GRPOConfig(num_generations=args.generations, beta=args.beta, kl_loss_mode="low_var_kl")
    learner = GRPOLearner(cluster, algorithm, reward_fns=rewards, metric_fns=[record])
    learner.should_sync_weights = True  # On the trainer's devices, Tunix takes the sampler's copy for the model itself.
    run.prepare(trainer)
    learner.train(batches())
    run.export()


if __name__ == "__main__":
    main()
