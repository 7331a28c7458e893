"""The child that traces a kernel at each choice of each knob, so that the search wastes no evaluation on them."""

import time
from collections.abc import Mapping
from typing import Any

from maxagent.judge.worker.public import withdraw_imports
from maxagent.kernels.imports.record import imports_of
from maxagent.kernels.knobs import Knob, read_knobs, write_knobs
from maxagent.tuning.protocol import KernelRequest, Trials
from maxagent.tuning.worker.tracing import import_kernel, program_digest

_SECONDS = 60.0  # After this long, a knob that has an effect keeps the rest of its choices untried.


def try_choices(request: KernelRequest) -> Trials:
    """Keep the choices at which the kernel can be traced, of the knobs that change its program."""
    tracer = _Tracer(request)
    knobs = read_knobs(request.source)
    effective = [knob for knob in knobs if tracer.has_effect(knob)]
    kept: dict[str, list[int]] = {knob.name: [] for knob in knobs}
    for knob in effective:
        listed = tracer.listed_choices(knob)
        kept[knob.name] = [place for place, choice in enumerate(listed) if tracer.may_work(knob, choice, effective)]
    return Trials(kept=kept)


class _Tracer:
    """Traces one kernel file with other values of its knobs."""

    def __init__(self, request: KernelRequest) -> None:
        self._request = request
        self._imports = imports_of(request.source)
        self._deadline = time.monotonic() + _SECONDS
        self._digests: dict[str, str | None] = {}
        module = import_kernel(request, request.source)
        self._table: dict[str, list[Any]] = module.KNOBS
        self._default = self._digests[request.source] = program_digest(request, module)

    def listed_choices(self, knob: Knob) -> list[Any]:
        return self._table[knob.name]

    def has_effect(self, knob: Knob) -> bool:
        """One that fails at every other value may still work together with others."""
        was_traced = False
        # A value may be clipped from above or from below, so the two ends decide, or the nearest that can be traced.
        others = [choice for choice in knob.choices if choice != knob.value]
        for choices in (others, others[::-1]):
            digest = next(filter(None, (self._digest({knob.name: choice}) for choice in choices)), None)
            if digest and digest != self._default:
                return True
            was_traced = was_traced or bool(digest)
        return not was_traced

    def may_work(self, knob: Knob, choice: Any, knobs: list[Knob]) -> bool:
        """A block often has to divide another, so a choice that fails alone is tried with the others at it too."""
        if choice == knob.value or time.monotonic() > self._deadline or self._digest({knob.name: choice}):
            return True
        peers = [other for other in knobs if other is not knob and choice in other.choices]
        groups = [peers, *([peer] for peer in peers)]
        return any(self._digest({other.name: choice for other in (knob, *group)}) for group in groups)

    def _digest(self, values: Mapping[str, Any]) -> str | None:
        """None if the kernel cannot be traced with these values."""
        source = write_knobs(self._request.source, values)
        if source not in self._digests:
            if self._imports.places:
                withdraw_imports(self._imports)
            try:
                self._digests[source] = program_digest(self._request, import_kernel(self._request, source))
            except Exception:  # The user's code may refuse a value in any way.
                self._digests[source] = None
        return self._digests[source]
