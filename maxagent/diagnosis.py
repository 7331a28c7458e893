"""`maxagent doctor` as a function: what works on this machine, and how to fix what does not."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from maxagent import sandbox
from maxagent.evidence import describe_evidence
from maxagent.judge import all_targets, device_libraries, tool_versions
from maxagent.tested_versions import TESTED_VERSIONS

_REQUIRED = ("jax", "jaxlib", "flax", "torch", "libcst", "ray", "langgraph", "sqlite-utils")


@dataclass(frozen=True)
class Finding:
    """A `warning` limits what maxagent can do here; a `problem` stops a main job."""

    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **dataclasses.asdict(self)}


def doctor() -> Diagnosis:
    """Inspect the installation, and start JAX and PyTorch in the sandbox. Nothing touches the network."""
    versions = tool_versions(_REQUIRED)
    findings = [_installed(name, version) for name, version in (versions | tool_versions(("flydsl",))).items()]
    findings += [
        Finding(name, "problem", "not installed; reinstall maxagent") for name in _REQUIRED if name not in versions
    ]
    if missing := sandbox.missing_protections():
        findings.append(Finding("confinement", "warning", f"{'; '.join(missing)}; kernels need --allow-unconfined"))
    else:
        findings.append(Finding("confinement", "ok", "Landlock and seccomp"))
    findings += [_starts("JAX", "jax:device_count"), _starts("PyTorch", "torch:get_num_threads")]
    for target in all_targets().values():
        lack, evidence = target.missing(), describe_evidence(target.evidence, target.basis)
        times = f"times are {evidence}" if target.gives_times else f"no device, so {evidence}"
        findings.append(Finding(target.name, "warning" if lack else "ok", lack or times))
    return Diagnosis(findings + ([_device_libraries()] if tool_versions(("flydsl",)).get("flydsl") else []))


def _installed(package: str, version: str) -> Finding:
    tested = TESTED_VERSIONS.get(package, version)
    if version.partition("+")[0] == tested.partition("+")[0]:  # A vendor's build of the same release will do.
        return Finding(package, "ok", version)
    return Finding(package, "warning", f"{version} is untested and may fail; run `pip install {package}=={tested}`")


def _device_libraries() -> Finding:
    if (folder := device_libraries()).joinpath("ocml.bc").exists():
        return Finding("ROCm device libraries", "ok", str(folder))
    fix = "install ROCm or conda-forge's rocm-device-libs, and set ROCM_PATH to the folder that holds amdgcn/bitcode"
    return Finding(
        "ROCm device libraries", "warning", f"missing, so FlyDSL kernels cannot use sin, erf and the like; {fix}"
    )


def _starts(library: str, entry: str) -> Finding:
    with sandbox.scratch_folder() as scratch:
        outcome = sandbox.run_named(sandbox.NamedJob(entry, {}, scratch))
    if outcome.status == "ok":
        return Finding(f"{library} in the sandbox", "ok", "starts")
    return Finding(f"{library} in the sandbox", "problem", f"{outcome.problem}; reinstall it in this environment")
