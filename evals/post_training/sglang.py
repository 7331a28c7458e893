"""Whether sglang-jax, on a CPU, gives an exported model's 32 greedy tokens.

    python evals/post_training/sglang.py ENVIRONMENT [FOLDER] [--migration OUT]

ENVIRONMENT is a virtual environment with sglang-jax, as in docs/serving.md. FOLDER is one that `save_pretrained` wrote,
with its tokenizer. Without it, SmolLM2-135M is trained with LoRA until it answers differently, and is exported. The
export goes through examples/prepare_for_sglang.py, and its tokens are compared with those of the migrated model's
`generate`, in float32. OUT is a migration that has the model's class; by default a Llama is migrated. The server
listens on loopback only. The exit status is 1 if a token differs.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx
from transformers import AutoTokenizer

import maxagent

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Rainbows form when"
# It is short, so that most of the tokens that are compared were not learnt by heart.
LESSON = f"{PROMPT} the sky spills its paint."
STEPS = 6
COUNT = 32
SECONDS = 600
SERVER_OPTIONS = (
    "--device cpu --dtype float32 --attention-backend native --host 127.0.0.1 --max-total-tokens 2048 "
    "--max-running-requests 1 --precompile-token-paddings 64 --disable-precompile --skip-server-warmup "
    "--grammar-backend none"
).split()


def request(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=SECONDS) as reply:
        return json.load(reply)


@contextlib.contextmanager
def serving(environment: Path, folder: Path, log: Path) -> Iterator[str]:
    """The address of a server for `folder`, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [environment / "bin/python", "-m", "sgl_jax.launch_server", "--model-path", folder, "--port", str(port)]
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_", "PYTHON"))}
    settings |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *SERVER_OPTIONS], env=settings, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + SECONDS
        while not answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise OSError("it did not start")
            time.sleep(1)
        yield url
    except OSError as error:
        sys.exit(f"{log.read_text()[-3000:]}\nsglang-jax failed: {error}. The end of its log is above.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def answers(url: str) -> bool:
    try:
        return bool(request(f"{url}/get_model_info"))
    except OSError:
        return False


def trained_with_lora(model: Any, lesson: list[int]) -> Any:
    tokens = jnp.array([lesson])
    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8)
    model = qwix.apply_lora_to_model(model, provider, tokens, rngs=nnx.Rngs(0))

    @nnx.jit
    def step(model: Any, optimizer: nnx.Optimizer) -> Any:
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        loss, grads = nnx.value_and_grad(lambda model: model(tokens, labels=tokens).loss, argnums=adapters)(model)
        optimizer.update(model, grads)
        return loss

    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.LoRAParam)
    losses = [float(step(model, optimizer)) for _ in range(STEPS)]
    print(f"In {STEPS} steps of LoRA, the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return model


def greedy_tokens(model: Any, prompt: list[int]) -> list[int]:
    options = {"max_new_tokens": COUNT, "do_sample": False, "eos_token_id": None, "repetition_penalty": 1.0}
    tokens = np.array([prompt])
    return list(model.generate(tokens, np.ones_like(tokens), **options)[0, len(prompt) :].tolist())


def main(arguments: argparse.Namespace, scratch: Path) -> int:
    if (out := arguments.migration) is None:
        out, paths = scratch / "out", {"examples": EXAMPLES / "chat_lm_examples.py", "runs": scratch / "runs"}
        maxagent.migrate(EXAMPLES / "chat_lm", out, include=["transformers"], verify=False, **paths)
    sys.path.insert(0, str(out))
    library = importlib.import_module("transformers_jax")
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder or SMOLLM2)
    prompt, folder = tokenizer(PROMPT).input_ids, arguments.folder or scratch / "export"
    untrained = None
    if arguments.folder is None:
        base = library.LlamaForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
        untrained = greedy_tokens(base, prompt)
        print(f"Before training:  {tokenizer.decode(untrained)!r}")
        model = trained_with_lora(base, tokenizer(LESSON).input_ids)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    else:
        (name,) = json.loads((arguments.folder / "config.json").read_text())["architectures"]
        if not hasattr(library, name):
            sys.exit(f"The migration has no {name}. Give --migration one that does.")
        model = getattr(library, name).from_pretrained(arguments.folder, dtype="float32")
    expected = greedy_tokens(model, prompt)
    if expected == untrained:
        sys.exit("Training changed no token, so an export without the adapters would pass too.")

    if subprocess.run([sys.executable, EXAMPLES / "prepare_for_sglang.py", folder, scratch / "served"]).returncode:
        return 2
    with serving(arguments.environment, scratch / "served", scratch / "server.log") as url:
        options = {"temperature": 0, "max_new_tokens": COUNT, "ignore_eos": True}
        reply = request(f"{url}/generate", {"text": PROMPT, "sampling_params": options})
    served = reply["output_ids"][-COUNT:]
    print(f"Migrated model:   {tokenizer.decode(expected)!r}\nsglang-jax:       {tokenizer.decode(served)!r}")
    same = sum(ours == theirs for ours, theirs in zip(expected, served, strict=False))
    print(f"{same} of {COUNT} greedy tokens are the same")
    return 0 if same == COUNT else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--migration", type=Path, metavar="OUT")
    given = parser.parse_args()
    if not (given.environment / "bin/python").exists():
        parser.error(f"{given.environment} is no virtual environment. docs/serving.md says how to make one.")
    if given.folder and not all((given.folder / name).is_file() for name in ("config.json", "tokenizer_config.json")):
        parser.error(f"{given.folder} lacks a model or a tokenizer. Save both into it with save_pretrained.")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(given, Path(temporary)))
