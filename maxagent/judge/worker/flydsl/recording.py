"""Running a kernel file's `workload` on tensors without contents, and keeping what it allocates and launches."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram, LauncherCall
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.flydsl import internals
from maxagent.kernels.hardware import AmdChip

_ALLOCATIONS = "empty empty_like empty_strided new_empty new_empty_strided".split()
_FILLS = "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full zero_ fill_".split()


def blank(spec: ArraySpec) -> torch.Tensor:
    """A tensor without contents. Its pages are never touched, so it takes no memory."""
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype))


def record(
    function: Callable[..., Any], arguments: Sequence[Any], chip: AmdChip | None = None
) -> tuple[FlydslProgram, list[ArraySpec]]:
    """Call the function, and return the program that it would run on a GPU, with the types of its results."""
    recorder = _Recorder([argument for argument in arguments if isinstance(argument, torch.Tensor)])
    with _without_a_gpu(chip), internals.calls_recorded(recorder.steps.append, recorder.locate), recorder:
        returned = function(*arguments)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    outputs = []
    for result in results:
        if not (isinstance(result, torch.Tensor) and result.is_contiguous()):
            raise Rejected("invalid", "workload() must return contiguous torch tensors that its kernels wrote")
        if (address := recorder.locate(result.data_ptr())) is None:
            raise Rejected("invalid", "workload() must allocate its results on each call, with torch.empty")
        outputs.append(address)
    sizes = [storage.nbytes() for storage in recorder.storages]
    specs = [_spec_of(result) for result in results]
    return FlydslProgram(buffers=sizes, steps=recorder.steps, outputs=outputs), specs


def _spec_of(tensor: torch.Tensor) -> ArraySpec:
    return ArraySpec(shape=tuple(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))


class _Recorder(TorchDispatchMode):
    """Notes each tensor that is allocated or filled, and refuses every PyTorch operator that computes."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        # They are held, so that no address is used twice.
        self.storages = [tensor.untyped_storage() for tensor in inputs]
        self.steps: list[LauncherCall | Fill] = []

    def locate(self, address: int) -> Address | None:
        """The buffer that a pointer points into, with the offset in it."""
        for number, storage in enumerate(self.storages):
            if 0 <= (offset := address - storage.data_ptr()) < storage.nbytes():
                return Address(buffer=number, offset=offset)
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (func.is_view or name in ("_unsafe_view", *_ALLOCATIONS, *_FILLS)):
            raise Rejected(
                "invalid",
                f"workload() runs PyTorch's {name}; it may only allocate tensors, view them and launch FlyDSL kernels",
            )
        result = func(*args, **(kwargs or {}))
        if name in _ALLOCATIONS + _FILLS and result.numel():
            if self.locate(result.data_ptr()) is None:
                self.storages.append(result.untyped_storage())
            if name in _FILLS:
                self._record_fill(result)
        return result

    def _record_fill(self, tensor: torch.Tensor) -> None:
        address = self.locate(tensor.data_ptr())
        if address is None or tensor.nbytes != tensor.untyped_storage().nbytes():
            raise Rejected("invalid", "workload() fills a part of a tensor; fill all of it, or do so in a kernel")
        element = tensor.reshape(-1)[:1].view(torch.uint8).tolist()
        self.steps.append(Fill(buffer=address.buffer, element=bytes(element).hex()))


class _DefaultStream(int):
    """Stands for `torch.cuda.current_stream()`, whether it is passed as it is or as its handle."""

    cuda_stream = 0


class _OnTheCpu(TorchFunctionMode):
    """Keeps every tensor on the CPU, and says that it is on the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(argument, str | torch.device) else argument for argument in args]
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            return True
        keywords = dict(kwargs or {})
        if "device" in keywords:
            keywords["device"] = "cpu"
        return func(*args, **keywords)


@contextlib.contextmanager
def _without_a_gpu(chip: AmdChip | None) -> Iterator[None]:
    """Inside, `torch.cuda` answers as if the chip were there, since a file that was written beside a GPU asks."""
    properties = None
    if chip:
        properties = types.SimpleNamespace(
            multi_processor_count=chip.compute_units, warp_size=WAVE_LANES, gcnArchName=chip.architecture
        )
    stand_ins: dict[str, Any] = {
        "current_stream": lambda *_, **__: _DefaultStream(),
        "current_device": lambda: 0,
        "get_device_properties": lambda *_, **__: properties,
        "synchronize": lambda *_, **__: None,
        "device": lambda *_: contextlib.nullcontext(),
        "_lazy_init": lambda: None,
    }
    with mock.patch.multiple(torch.cuda, **stand_ins), _OnTheCpu():
        yield
