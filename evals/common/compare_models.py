"""Compare language models on repairs, correct kernels, estimated speed-up and cost. It needs a key, and spends money.

    python evals/common/compare_models.py RUNS [--model NAME]... [--endpoint URL] [--max-tokens N] [--workload NAME]...

By default it sets a standard Gemini model against a Lite one. The cap holds for each task. RUNS must be a new folder.
"""

import argparse
import statistics
from pathlib import Path

import maxagent
from maxagent.agents.models.settings import DEFAULT_MODEL

MODULES = Path(__file__).with_name("unsupported_modules.py")
WORKLOADS = ("rmsnorm", "matmul", "swiglu", "attention")


def verified(runs: Path, llm: maxagent.Llm | None) -> tuple[set[str], maxagent.MigrationResult]:
    runs.mkdir(parents=True)
    (examples := runs / "examples.py").write_text(f"from {MODULES.stem} import examples\n")
    result = maxagent.migrate(MODULES, runs / "out", examples=examples, llm=llm, runs=runs)
    return {module.name for module in result.modules if module.status == "verified"}, result


def row(llm: maxagent.Llm, failing: set[str], workloads: list[str], runs: Path) -> str:
    sound, migration = verified(runs, llm)
    jobs = []
    for name in workloads:
        # As a file, a built-in has no seed that the model could copy. It still sees the rules' draft.
        reference = Path(maxagent.__file__).parent / "kernels/workloads" / name.replace("-", "_") / "reference.py"
        jobs.append(
            maxagent.write_kernel(reference if reference.exists() else name, llm=llm, target="tpu-v6e", runs=runs)
        )
    own = [job.best.result for job in jobs if job.best and not any("rules took over" in note for note in job.notes)]
    kernels = [result for result in own if result["kernel_share"] >= 0.5]
    speedups = [result["speedup"] for result in kernels if result["speedup"]]
    usages = [migration.usage, *(job.usage for job in jobs)]
    cells = (
        llm.models[0],
        f"{len(sound & failing)} of {len(failing)}",
        f"{len(kernels)} of {len(jobs)}",
        f"{statistics.geometric_mean(speedups):.2f}×" if speedups else "none",
        f"{sum(usage.input_tokens + usage.output_tokens for usage in usages):,}",
        f"${sum(usage.cost or 0 for usage in usages):.2f}" if any(usage.cost for usage in usages) else "unknown",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--workload", action="append")
    parser.add_argument("--endpoint")
    parser.add_argument("--max-tokens", type=int, default=300_000)
    options = parser.parse_args()
    sound, by_rules = verified(options.runs / "rules", None)
    failing = {module.name for module in by_rules.modules} - sound
    print(
        "| Model | Repaired | Correct kernels | Speed-up, estimated | Tokens | Cost, estimated |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for number, model in enumerate(options.model or (DEFAULT_MODEL, "gemini-3.5-flash-lite")):
        llm = maxagent.Llm(model, options.endpoint, options.max_tokens)
        print(row(llm, failing, options.workload or list(WORKLOADS), options.runs / str(number)), flush=True)


if __name__ == "__main__":
    main()
