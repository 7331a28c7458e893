"""Direct preference optimisation with Tunix. To resume a run, repeat its command.

Each line of the data is {"prompt": ..., "chosen": ..., "rejected": ...}.
"""

import jax
import numpy as np
from tunix import DPOTrainer, DPOTrainingConfig
from tunix_recipe import data, options
from tunix_recipe.data import PAD
from tunix_recipe.run import RecordLosses, Run

Example = dict[str, list[int]]  # The tokens of the prompt, and of the chosen and the rejected completion.


def example_of(row: data.Row, texts: data.Texts) -> tuple[Example, int]:
    if not (prompt := texts.prompt(row["prompt"])):
        raise ValueError("the prompt is empty")
    chosen, rejected = (texts.completion(row["prompt"], row[part]) for part in ("chosen", "rejected"))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}, len(prompt) + max(len(chosen), len(rejected))


def batch_of(examples: list[Example], prompt_length: int, completion_length: int) -> dict[str, np.ndarray]:
    batch: dict[str, np.ndarray] = {}
    for part, length in {"prompt": prompt_length, "chosen": completion_length, "rejected": completion_length}.items():
        tokens = data.padded([example[part] for example in examples], length, on_the_left=part == "prompt")
        batch |= {f"{part}_ids": tokens, f"{part}_mask": tokens != PAD}
    return batch


def main() -> None:
    parser = options.parser("dpo", __doc__, learning_rate=1e-6)
    parser.add_argument("--beta", type=options.not_negative, default=0.1, help="of the DPO loss (%(default)s)")
    args = parser.parse_args()
    mesh = options.make_mesh(args.mesh, jax.devices(), args.batch_size)
    run = Run(args, mesh)
    examples = data.read(args.data, lambda row: example_of(row, run.texts), args.max_length)
    prompt_length = max(len(example["prompt"]) for example in examples)
    completion_length = max(len(example[part]) for example in examples for part in ("chosen", "rejected"))
    batches = data.batches(examples, args.batch_size, args.steps, args.seed)

    config = DPOTrainingConfig(beta=args.beta, **run.start(prompt_length + completion_length))
    with mesh:
        trainer = DPOTrainer(run.model, run.reference, run.optimizer, config)
        trainer.with_training_hooks(RecordLosses(run))
        run.prepare(trainer)
        trainer.train(batch_of(batch, prompt_length, completion_length) for batch in batches)
    run.export()


if __name__ == "__main__":
    main()
