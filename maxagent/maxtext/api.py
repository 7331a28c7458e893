"""`maxagent maxtext` as a function."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.maxtext import entries, folder, inputs
from maxagent.maxtext.emitted.check_logits import CHECKPOINT, CONFIG, SCRIPT
from maxagent.maxtext.protocol import (
    CheckRequest,
    Conversion,
    ConvertRequest,
    ExamineRequest,
    LogitCheck,
    Misfit,
    Refusal,
)
from maxagent.migration import MigratedModel, read_migrated_model
from maxagent.progress import Listener, Update, ignore

Status = Literal["verified", "unverified", "mismatch", "unsupported"]

_SECONDS = 4 * 3600
_NEW_ENVIRONMENT = "maxtext-env"

_Reply = TypeVar("_Reply")


@dataclass(frozen=True)
class MaxTextResult:
    """How the class `model` fared. The folder `out` is written only if `status` is `verified` or `unverified`.

    `logits` is there only if MaxText ran. `verify_commands` make MaxText's environment and run that check.
    """

    status: Status
    model: str
    misfits: list[Misfit] = field(default_factory=list)
    decoder_block: str | None = None
    logits: LogitCheck | None = None
    notes: list[str] = field(default_factory=list)
    out: Path | None = None
    verify_commands: list[str] = field(default_factory=list)
    train_command: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "out": str(self.out) if self.out else None}


def maxtext(
    migrated: str | Path,
    out: str | Path,
    *,
    weights: str | Path | None = None,
    model: str | None = None,
    python: str | Path | None = None,
    force: bool = False,
    on_progress: Listener = ignore,
) -> MaxTextResult:
    """Write MaxText's config and checkpoint to `out`, for a decoder in the folder `migrated` with these `weights`.

    With the `python` of MaxText's environment, compare the logits inside MaxText first. `model` names the class to
    load, if the weights do not.
    """
    migration = read_migrated_model(migrated)
    if migration is None:
        raise InputError(f"{migrated} holds no migration. Give a folder that `maxagent migrate` wrote.")
    target = Path(out).resolve()
    folder.require_free(target, force)
    environment = inputs.find_environment(python) if python else None
    if weights is None or not (migration.root / inputs.LIBRARY).is_dir():
        on_progress(Update("Building the migration's examples"))
        return _examine(migration)

    on_progress(Update(f"Finding {weights}"))
    cls = inputs.find_class(migration, inputs.read_config(weights), model)
    pretrained = inputs.find_weights(weights)
    if any(path.is_relative_to(target / CHECKPOINT) for path in (pretrained.folder, migration.root)):
        raise InputError(f"The checkpoint would replace its own source in {target}. Choose another folder with -o.")
    limits = _limits_for(pretrained)
    with folder.staging_for(target) as staging:
        on_progress(Update(f"Converting {cls.name}"))
        request = ConvertRequest(migration.root, migration.package, cls.module, cls.name, pretrained.folder, staging)
        job = sandbox.Job(staging.parent, (migration.root, pretrained.folder, *pretrained.files), limits=limits)
        conversion: Conversion = _reply(sandbox.run(entries.convert, request, job), cls.name)
        if (decoder := conversion.decoder) is None:
            return MaxTextResult("unsupported", conversion.model, conversion.misfits)
        folder.write_text_files(staging, target, conversion.model, decoder, pretrained.tokenizer)

        logits = None
        if environment:
            on_progress(Update("Comparing the logits inside MaxText"))
            logits = _check_logits(environment, staging, limits)
            if not logits.passed:
                return MaxTextResult("mismatch", conversion.model, decoder_block=decoder.decoder_block, logits=logits)
        folder.publish(staging, target, force)

    interpreter = str(environment.python) if environment else f"{_NEW_ENVIRONMENT}/bin/python"
    train = [interpreter, "-m", "maxtext.trainers.pre_train.train", str(target / CONFIG), "run_name=trial"]
    return MaxTextResult(
        status="verified" if logits else "unverified",
        model=conversion.model,
        decoder_block=decoder.decoder_block,
        logits=logits,
        notes=conversion.notes,
        out=target,
        verify_commands=[] if logits else _verify_commands(interpreter, target),
        train_command=f"DECOUPLE_GCLOUD=TRUE {shlex.join(train)}",
    )


def _examine(migration: MigratedModel) -> MaxTextResult:
    with sandbox.scratch_folder() as scratch:
        job = sandbox.Job(scratch, (migration.root,), limits=sandbox.Limits(seconds=_SECONDS))
        outcome = sandbox.run(entries.examine, ExamineRequest(migration), job)
    conversion: Conversion = _reply(outcome, "The migration's examples")
    return MaxTextResult("unsupported", conversion.model, conversion.misfits)


def _check_logits(environment: inputs.Environment, staging: Path, limits: sandbox.Limits) -> LogitCheck:
    with sandbox.scratch_folder() as scratch:
        job = sandbox.Job(scratch, (staging, *environment.readable), limits=limits)
        outcome = sandbox.run(entries.check_logits, CheckRequest(environment.python, staging), job)
    if isinstance(outcome.result, LogitCheck):
        return outcome.result
    cause = outcome.result.message if outcome.result else outcome.problem
    raise InputError(
        f"MaxText stopped: {cause.rstrip('.')}. Run again without --python, which writes the conversion unverified, "
        f"with the versions that are tested in its {folder.REQUIREMENTS}."
    )


def _verify_commands(interpreter: str, target: Path) -> list[str]:
    commands = (
        ["python3.12", "-m", "venv", _NEW_ENVIRONMENT],
        [interpreter, "-m", "pip", "install", "-r", str(target / folder.REQUIREMENTS)],
        [interpreter, str(target / SCRIPT)],
    )
    return [shlex.join(command) for command in commands]


def _limits_for(pretrained: inputs.Pretrained) -> sandbox.Limits:
    """In float32 the weights may be twice their stored size, and an untied head adds to that."""
    size = 4 * sum(file.stat().st_size for file in pretrained.files)
    memory_bytes = sandbox.Limits().memory_bytes + 2 * size
    return sandbox.Limits(seconds=_SECONDS, memory_bytes=memory_bytes, scratch_bytes=size + 2**30)


def _reply(outcome: sandbox.Outcome[_Reply | Refusal], subject: str) -> _Reply:
    if outcome.status != "ok":
        during = f" while {outcome.stage}" if outcome.stage else ""
        fix = "Use a machine with more memory" if outcome.status == "memory" else "Fix that and run again"
        raise InputError(f"{subject} stopped{during}: {outcome.problem.rstrip('.')}. {fix}.")
    if isinstance(reply := outcome.reply, Refusal):
        raise InputError(reply.message)
    return reply
