"""`maxagent doctor` as a function: what works on this machine, and how to fix what does not."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from maxagent import sandbox
from maxagent.diagnosis import entries
from maxagent.evidence import describe_evidence
from maxagent.judge import Target, all_targets, device_libraries, tool_versions
from maxagent.tested_versions import TESTED_VERSIONS

_REQUIRED = ("jax", "jaxlib", "flax", "torch", "libcst", "ray", "langgraph", "sqlite-utils")


@dataclass(frozen=True)
class DoctorFinding:
    """The state of one package, protection or target. A `warning` limits maxagent here; a `problem` stops a job."""

    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """All that `doctor` found. The installation is `healthy` unless a finding is a problem."""

    findings: list[DoctorFinding]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"healthy": self.healthy, **dataclasses.asdict(self)}


def doctor() -> Diagnosis:
    """Inspect the installation, and start JAX and PyTorch in the sandbox. Nothing touches the network."""
    versions = tool_versions((*_REQUIRED, "flydsl"))
    absent = [package for package in _REQUIRED if package not in versions]
    findings = [
        *(_check_version(package, version) for package, version in versions.items()),
        *(DoctorFinding(package, "problem", "not installed; reinstall maxagent") for package in absent),
        _check_confinement(),
        _check_start("JAX", entries.start_jax),
        _check_start("PyTorch", entries.start_torch),
        *map(_check_target, all_targets().values()),
    ]
    if versions.get("flydsl"):
        findings.append(_check_device_libraries())
    return Diagnosis(findings)


def _check_version(package: str, version: str) -> DoctorFinding:
    tested = TESTED_VERSIONS.get(package, version)
    if version.partition("+")[0] == tested.partition("+")[0]:  # A vendor's build of the same release will do.
        return DoctorFinding(package, "ok", version)
    fix = f"run `pip install {package}=={tested}`"
    return DoctorFinding(package, "warning", f"{version} is untested and may fail; {fix}")


def _check_confinement() -> DoctorFinding:
    if missing := sandbox.missing_protections():
        return DoctorFinding("confinement", "warning", f"{'; '.join(missing)}; kernels need --allow-unconfined")
    return DoctorFinding("confinement", "ok", "Landlock and seccomp")


def _check_start(library: str, entry: sandbox.Entry[None, None]) -> DoctorFinding:
    name = f"{library} in the sandbox"
    with sandbox.scratch_folder() as scratch:
        outcome = sandbox.run(entry, None, sandbox.Job(scratch))
    if outcome.status == "ok":
        return DoctorFinding(name, "ok", "starts")
    return DoctorFinding(name, "problem", f"{outcome.problem}; reinstall it in this environment")


def _check_target(target: Target) -> DoctorFinding:
    if lack := target.missing():
        return DoctorFinding(target.name, "warning", lack)
    evidence = describe_evidence(target.evidence, target.basis)
    detail = f"times are {evidence}" if target.gives_times else f"no device, so {evidence}"
    return DoctorFinding(target.name, "ok", detail)


def _check_device_libraries() -> DoctorFinding:
    name, folder = "ROCm device libraries", device_libraries()
    if (folder / "ocml.bc").exists():
        return DoctorFinding(name, "ok", str(folder))
    fix = "install ROCm or conda-forge's rocm-device-libs, and set ROCM_PATH to the folder that holds amdgcn/bitcode"
    return DoctorFinding(name, "warning", f"missing, so FlyDSL kernels cannot use sin, erf and the like; {fix}")
