"""`maxagent check` as a function."""

from collections.abc import Mapping
from pathlib import Path

from maxagent import sandbox
from maxagent.judge.pipeline import DEFAULT_TIMEOUT, open_judge
from maxagent.judge.protocol.result import CheckResult
from maxagent.judge.targets.registry import find_target
from maxagent.judge.user_files import function_kernel, read_kernel, require_jax_reference
from maxagent.judge.versions import tool_versions
from maxagent.kernels.functions.calls import names_function, parse_call
from maxagent.kernels.workload import load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Store
from maxagent.runs.settings import stored_workload


def check(
    workload: str | Path,
    kernel: str | Path,
    *,
    target: str | None = None,
    shape: str | Mapping[str, int] | None = None,
    dtype: str | None = None,
    grad: bool = False,
    skip_correctness: bool = False,
    full_shape: bool = False,
    use_cache: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> CheckResult:
    """Judge `kernel` against `workload`, and store the verdict.

    Each is a Python file or a function, as in `"package.module:function(bf16[8, 128])"`. A workload may be a built-in.
    An interpreter checks the full shape if that takes seconds, and with `full_shape` if it takes minutes.
    A bad kernel is a verdict; anything else that is wrong raises `InputError`.
    """
    chosen = find_target(target)
    loaded = load_workload(workload, chosen.backend, shape, dtype, grad=grad)
    require_jax_reference(loaded)
    if names_function(kernel):
        source, name = function_kernel(kernel, workload, loaded, chosen), parse_call(kernel).function
    else:
        source, name = read_kernel(Path(kernel), chosen), Path(kernel).name
    sandbox.require_confinement(allow_unconfined)
    with Store(runs) as store:
        on_progress(Update(f"Tracing the reference of {loaded.name}"))
        with open_judge(loaded, chosen, timeout, store.folder if use_cache else None) as judge:
            on_progress(Update(f"Judging {name} for {chosen.name}"))
            result = judge.evaluate(source, skip_correctness=skip_correctness, full_shape=full_shape or "if quick")
        run = store.add_check_run(loaded.name, chosen.name, {"workload": stored_workload(loaded)})
        stored = store.add_candidate(run, source, result.to_json(), tool_versions(), operator="given", note=str(kernel))
        if rejected := store.standings.get(stored.id).rejected_as:
            note = f"This source was rejected as candidate {rejected}, so it can neither win nor be exported."
            result = result.with_notes(note)
        if stored.run_result:  # A measurement of the same source has overruled this verdict.
            note = f"This source was {stored.result['verdict']} on the device, so it can neither win nor be exported."
            result = result.with_notes(note)
    on_progress(Update(f"Stored as {stored.id}", candidate=stored))
    return result
