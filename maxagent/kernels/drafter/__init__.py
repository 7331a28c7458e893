"""The drafter: from a reference's jaxpr to Pallas kernels for a TPU, by rule."""

from maxagent.kernels.drafter.file import Draft, Reference, draft
from maxagent.kernels.drafter.graph import CannotDraft

__all__ = ["CannotDraft", "Draft", "Reference", "draft"]
