"""`maxagent doctor` as a function: what works on this machine, and how to fix what does not."""

import sys

from maxagent import sandbox
from maxagent.diagnosis import entries
from maxagent.diagnosis.findings import Diagnosis, DoctorFinding
from maxagent.diagnosis.packages import INSPECTED, JAX_PACKAGES, Packages
from maxagent.evidence import describe_evidence
from maxagent.judge import Target, all_targets, device_libraries, tool_versions

# Each library that is started, its entry, and the packages that may be at fault if it fails.
_STARTS = (
    ("JAX", entries.start_jax, JAX_PACKAGES),
    ("Flax", entries.start_flax, (*JAX_PACKAGES, "optax")),
    ("PyTorch", entries.start_torch, ("torch",)),
)


def doctor() -> Diagnosis:
    """Inspect the installation, and start JAX, Flax and PyTorch in the sandbox. Nothing touches the network."""
    versions = tool_versions(INSPECTED)
    packages = Packages(versions, sys.version_info[:2])
    findings, failing = [*packages.findings(), _check_confinement()], []
    for library, entry, suspects in _STARTS:
        findings.append(started := _check_start(library, entry))
        if started.status != "ok":
            failing.append(suspects)
    findings += map(_check_target, all_targets().values())
    if versions.get("flydsl"):
        findings.append(_check_device_libraries())
    return Diagnosis(findings, packages.fix(failing))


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
    return DoctorFinding(name, "problem", outcome.problem)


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
