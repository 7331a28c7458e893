import maxagent
from maxagent.cli import options


def workloads(as_json: options.Json = False) -> None:
    """List the built-in workloads and their shapes."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import plain

    if as_json:
        return output.print_json({"workloads": maxagent.workloads()})
    for workload in maxagent.workloads():
        output.show(plain(f"{workload['name']:17}", "bold") + plain(workload["description"]))
        for backend, sizes in (workload["shapes"] | workload["named"]).items():
            output.show(plain(f"{'':17}{backend}: {','.join(f'{name}={size}' for name, size in sizes.items())}"))


def targets(as_json: options.Json = False) -> None:
    """List the targets, and whether their times are measured or estimated."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import plain

    if as_json:
        return output.print_json({"targets": maxagent.targets()})
    for target in maxagent.targets():
        detail = f"{target['evidence'] or 'no times':11}{target['missing'] or target['description']}"
        output.show(plain(f"{target['name']:9}", "bold") + plain(detail))
