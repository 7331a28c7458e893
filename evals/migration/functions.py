"""Verify the functions of three repositories that generate, decode, preprocess and export.

    python evals/migration/functions.py FOLDER [NAME...]

FOLDER holds a checkout of each repository below, under its own name. whisper needs tiktoken and numba.
"""

import sys
import tempfile
import time
from pathlib import Path

import maxagent
from maxagent.migration.output.report_contents import headline

EXAMPLES = {"llama2.c": "llama2c_examples.py", "nanoGPT": "nanogpt_examples.py", "whisper": "whisper_examples.py"}


def migrate(checkout):
    """Print each function's status. Returns whether all verify."""
    examples = Path(__file__).with_name("function_examples") / EXAMPLES[checkout.name]
    with tempfile.TemporaryDirectory() as scratch:
        start = time.monotonic()
        result = maxagent.migrate(checkout, Path(scratch, "out"), examples=examples, runs=scratch)
    print(f"{checkout.name}, in {time.monotonic() - start:.0f} s. {headline(result.to_json())}")
    for function in result.functions:
        print(f"  {function.name} {function.status}: {function.reason}")
    for slow in result.slow_lines:
        print(f"  {slow.file}, line {slow.line} ({slow.kind}): {slow.cause}", flush=True)
    return all(function.status == "verified" for function in result.functions)


def main(folder, *chosen):
    outcomes = [migrate(Path(folder, name)) for name in chosen or EXAMPLES]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
