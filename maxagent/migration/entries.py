"""Every call that a migration makes into a confined child. The requests and replies are in `protocol/calls.py`."""

import os

from maxagent import sandbox
from maxagent.migration.protocol import calls, memory
from maxagent.migration.protocol.torch_environment import TORCH_ENVIRONMENT


def _preload_torch() -> None:
    os.environ.update(TORCH_ENVIRONMENT)
    from maxagent.migration.worker.torch import record  # noqa: F401


def _preload_jax() -> None:
    """This must neither start a back end, which would not survive the fork, nor import torch."""
    from maxagent.migration.worker.jax import replay  # noqa: F401
    from maxagent.sandbox.worker.lowering import share_contexts

    share_contexts()


@sandbox.entry(preload=_preload_torch)
def infer_examples(request: calls.InferExamplesRequest) -> None:
    """Guess examples from the source. They are left in the scratch folder, for `read_found`."""
    from maxagent.migration.worker.discovery import inference

    inference.infer_examples(request)


@sandbox.entry(preload=_preload_torch)
def record_calls(request: calls.RecordCallsRequest) -> None:
    """Take examples from the user's own command. They are left in the scratch folder, for `read_found`."""
    from maxagent.migration.worker.discovery import observed_command

    observed_command.record_calls(request)


@sandbox.entry(preload=_preload_torch)
def excerpt_libraries(request: calls.ExcerptRequest) -> calls.ExcerptReply:
    """Cut out of installed libraries what the examples reach."""
    from maxagent.migration.worker.libraries import reach

    return reach.excerpt_libraries(request)


@sandbox.entry(preload=_preload_torch)
def record_examples(request: calls.RecordRequest) -> calls.RecordReply:
    """Run the examples under PyTorch. Their weights, inputs and results are left in the scratch folder."""
    from maxagent.migration.worker.torch import record

    return record.record_examples(request)


@sandbox.entry(preload=_preload_jax)
def replay_cases(request: calls.ReplayRequest) -> None:
    """Run the recorded cases under JAX. Each one's `CaseReplay` and results are left in the scratch folder."""
    from maxagent.migration.worker.jax import replay

    replay.replay_cases(request)


@sandbox.entry(preload=_preload_jax)
def survey_model(request: memory.SurveyRequest) -> memory.Survey | memory.SurveyRefused:
    """Size up a migrated model on several meshes, without making its arrays."""
    from maxagent.migration.worker.jax import memory_survey

    return memory_survey.survey_model(request)


# The training runs have no preload, since the user's command may set variables that an import reads.


@sandbox.entry()
def train_original(request: calls.TrainOriginalRequest) -> calls.TrainingReply:
    """Run the first steps of a training script under PyTorch."""
    from maxagent.migration.worker.torch import training

    return training.train_original(request)


@sandbox.entry()
def train_migrated(request: calls.TrainMigratedRequest) -> calls.TrainingReply:
    """Run the same steps of the migrated script under JAX."""
    from maxagent.migration.worker.jax import training

    return training.train_migrated(request)


@sandbox.entry(preload=_preload_torch)
def convert_checkpoint(request: calls.ConvertCheckpointRequest) -> calls.ConvertCheckpointReply:
    """Write a PyTorch checkpoint as one safetensors file."""
    from maxagent.migration.worker.torch import checkpoints

    return checkpoints.convert_checkpoint(request)
