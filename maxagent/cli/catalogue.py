"""The commands `maxagent workloads` and `maxagent targets`."""

import maxagent
from maxagent.cli import options


def workloads(as_json: options.Json = False) -> None:
    """List the built-in workloads and their shapes."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import plain

    if as_json:
        output.print_json({"workloads": maxagent.workloads()})
        return
    width = max(len(workload["name"]) for workload in maxagent.workloads()) + 2
    for workload in maxagent.workloads():
        output.show(plain(f"{workload['name']:{width}}", "bold") + plain(workload["description"]))
        for backend, sizes in (workload["shapes"] | workload["named"]).items():
            shape = ",".join(f"{name}={size}" for name, size in sizes.items())
            output.say(f"{'':{width}}{backend}: {shape}")


def targets(as_json: options.Json = False) -> None:
    """List the targets, and whether their times are measured, or estimated from compiling or only lowering."""
    from maxagent.cli import output
    from maxagent.evidence import describe_evidence
    from maxagent.leaderboard.terminal import plain

    if as_json:
        output.print_json({"targets": maxagent.targets()})
        return
    for target in maxagent.targets():
        evidence = describe_evidence(target["evidence"], target["basis"])
        detail = f"{evidence:25}{target['missing'] or target['description']}"
        output.show(plain(f"{target['name']:13}", "bold") + plain(detail))
