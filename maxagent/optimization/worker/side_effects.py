"""Keeping a trial trace of a model's code from changing the model.

Code that fills a cache, records outputs or makes parameters can be neither traced twice nor replaced, so it raises.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from flax import linen

from maxagent.migration import SUPPORT_MODULE
from maxagent.optimization.emitted.rollback import SideEffect, forbidding_changes

_STATEFUL_IN_SUPPORT = ("Cache", "_layer"), ("OutputRecorder", "part_of")
_STATEFUL_IN_LINEN = "__post_init__", "param", "variable", "put_variable", "make_rng", "sow"


@contextlib.contextmanager
def forbidding_side_effects(code: Callable[[], Any]) -> Iterator[None]:
    """Raise `SideEffect` if `code` has one in this context, and leave the objects that it sees as they were."""
    with forbidding_changes(code), contextlib.ExitStack() as patches:
        for name, method in _STATEFUL_IN_SUPPORT:
            if cls := getattr(sys.modules.get(SUPPORT_MODULE), name, None):
                patches.enter_context(mock.patch.object(cls, method, _refuse, create=True))
        for method in _STATEFUL_IN_LINEN:
            patches.enter_context(mock.patch.object(linen.Module, method, _refuse))
        patches.enter_context(linen.intercept_methods(_refuse))
        yield


def _refuse(*arguments: Any, **options: Any) -> None:
    raise SideEffect
