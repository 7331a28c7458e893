"""The drafter: from a reference's jaxpr to Pallas kernels for a TPU, by rule."""

from maxagent.kernels.worker.drafter.file import Draft, Reference, draft
from maxagent.kernels.worker.drafter.graph import CannotDraft

__all__ = ["CannotDraft", "Draft", "Reference", "draft"]
