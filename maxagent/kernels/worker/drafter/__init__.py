"""The drafter: from a reference's jaxpr to Pallas kernels for a TPU, by rule."""

from maxagent.kernels.worker.drafter.file import KernelDraft, TracedReference, draft
from maxagent.kernels.worker.drafter.graph import CannotDraft
from maxagent.kernels.worker.drafter.plain import write_function_body
from maxagent.kernels.worker.drafter.writing import Names

__all__ = ["CannotDraft", "KernelDraft", "Names", "TracedReference", "draft", "write_function_body"]
