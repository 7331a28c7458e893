"""`maxagent migrate` and `maxagent verify` as functions. They put the steps of `pipeline.py` in order."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from maxagent import sandbox
from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration import history
from maxagent.migration.assistant import MigrationAssistant
from maxagent.migration.examples import proposals
from maxagent.migration.examples.reading import read_examples
from maxagent.migration.examples.recording import Examples
from maxagent.migration.output.result import MigrationResult
from maxagent.migration.pipeline import Pipeline
from maxagent.migration.project import checked_code, origin
from maxagent.migration.project.destination import Destination, default_out
from maxagent.migration.project.manifest import Manifest, read_manifest
from maxagent.migration.protocol.axes import parse_mesh
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.found_examples import Obstacles
from maxagent.migration.repair import earlier_repairs
from maxagent.migration.verify.sharded import require_simulable
from maxagent.progress import Listener, ignore
from maxagent.runs import DEFAULT_FOLDER


def migrate(
    source: str | Path,
    out: str | Path | None = None,
    *,
    examples: str | Path | None = None,
    observe: str | None = None,
    include: Sequence[str] = (),
    verify: bool = True,
    force: bool = False,
    llm: MigrationAssistant | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MigrationResult:
    """Rewrite the folder or file `source` as Flax NNX in `out`, and verify each module against PyTorch.

    `examples` is a file whose `examples()` yields `(module or function, args, kwargs)`. Without one they are recorded
    from the command `observe`, or else inferred. What they reach in the installed packages `include` is migrated too.
    An `llm`, such as `maxagent.Llm()`, proposes missing examples and repairs what fails. Bad input raises `InputError`.
    """
    source = Path(source)
    out = Path(out).resolve() if out else default_out(source)
    examples_file = Path(examples) if examples else None
    packages = [include] if isinstance(include, str) else list(include)

    with sandbox.scratch_folder() as scratch, history.open_store(source, runs) as store:
        pipeline = Pipeline(out, scratch, on_progress, verifies=verify)
        calls_folder = Path(runs) if store else out / STATE_FOLDER
        assistant = llm.join_migration(source, calls_folder, allow_unconfined, on_progress) if llm else None

        # Read the source. What could not be written in the end is refused now, before the work.
        tree = pipeline.read_project(source, packages)
        destination = Destination(out, source, tree, force, examples_file)
        destination.check_additions(writes_examples=not examples_file, writes_tests=verify)
        pipeline = dataclasses.replace(pipeline, edits=destination.edits())
        saved_repairs = earlier_repairs.recorded(destination.manifest, out, tree, store)

        # Run the original on examples, and rewrite it with what that showed.
        obstacles: Obstacles = {}
        if examples_file:
            found: Examples | None = read_examples(examples_file)
        else:
            found, obstacles = pipeline.find_examples(tree, observe)
            found = proposals.with_proposals(found, proposals.carry_over(destination.manifest, tree, scratch))
        original = pipeline.run_original(tree, found, observe)
        migrated = pipeline.rewrite(original, saved_repairs)
        destination.check(migrated.translation.files)

        # A model may know how to call the modules that no example runs. Both steps then start over.
        if assistant and verify and not examples_file and (missing := pipeline.missing_examples(original, migrated)):
            found = proposals.with_proposals(found, assistant.propose_examples(missing))
            original = pipeline.run_original(original.tree, found, observe, original.training_run)
            migrated = pipeline.rewrite(original, saved_repairs)
            destination.check(migrated.translation.files)

        # Compare the two, and have the model repair what differs.
        if verify:
            migrated = pipeline.compare(original, migrated, None if force else destination.manifest.get("checks"))
        if assistant:
            migrated = pipeline.repair(original, migrated, assistant)

        # Report. Until this `write`, `out` has only been read.
        repairs = earlier_repairs.to_keep(migrated.translation, tree, migrated.carried_repairs)
        result = pipeline.report(original, migrated, repairs, destination.notes(), assistant, obstacles)
        result = pipeline.write(destination, original, migrated, result, repairs, observe, packages)

        assistants_run = assistant.close(result) if assistant else None
        if store:
            code = checked_code.read(migrated.folder, checked_code.originals(original.tree))
            history.record(store, source, original.tree, code, result, only_verifies=False, run=assistants_run)
    return result


def verify(
    out: str | Path,
    *,
    source: str | Path | None = None,
    examples: str | Path | None = None,
    mesh: str | Mapping[str, int] | None = "fsdp=2,tensor=4",
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MigrationResult:
    """Check `out` as it is now against the source that it was migrated from. Nothing in it is changed.

    `source` says where that is, if it has not kept its place beside `out`.
    Unless `mesh` is None, the models are also sharded over so many simulated devices, and must compute the same there.
    """
    mesh_sizes = None if mesh is None else parse_mesh(mesh)
    require_simulable(mesh_sizes or {})
    out = Path(out).resolve()
    manifest = read_manifest(out)
    if manifest is None:
        raise InputError(f"{out} holds no migration. Give the folder that `maxagent migrate` wrote.")
    source = Path(source) if source else origin.find_source(out, manifest)
    earlier_examples = _examples_of_the_migration(out, manifest)

    with sandbox.scratch_folder() as scratch, history.open_store(source, runs) as store:
        pipeline = Pipeline(out, scratch, on_progress)
        tree = pipeline.read_project(source, manifest.get("include", ()))
        origin.require_related(tree, out, manifest)
        found = read_examples(Path(examples)) if examples else earlier_examples or pipeline.find_examples(tree)[0]
        original = pipeline.run_original(tree, found, manifest.get("command"))

        migrated = pipeline.take_as_it_is(original)
        code = checked_code.read_edited(out, original.tree, manifest.get("files", {}))
        migrated = pipeline.compare(original, migrated)

        repairs = earlier_repairs.found_in_edited(code, tree, manifest)
        result = pipeline.report(original, migrated, repairs, origin.notes_on_changes(tree, manifest))
        if mesh_sizes:
            result = dataclasses.replace(result, sharding=pipeline.compare_sharded(original, migrated, mesh_sizes))
        if store:
            history.record(store, source, original.tree, code, result, only_verifies=True)
    return result


def _examples_of_the_migration(out: Path, manifest: Manifest) -> Examples | None:
    """The examples that a migration used. Those that it found are in `out`, where the user may have edited them."""
    if not (stored := manifest["examples"]):
        return None
    examples = Examples(**stored)
    if not examples.is_users and (out / EXAMPLES_FILE).exists():
        return dataclasses.replace(examples, source=read_examples(out / EXAMPLES_FILE).source)
    return examples
