"""Everything that reaches into FlyDSL's private modules. It was written against version 0.5."""

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from flydsl._mlir import ir as mlir
from flydsl.compiler import jit_function
from flydsl.compiler.backends import get_backend
from flydsl.compiler.jit_executor import CompiledArtifact
from flydsl.compiler.kernel_function import CompilationContext
from flydsl.compiler.llvm_options import llvm_options
from flydsl.compiler.protocol import c_abi_spec

from maxagent.judge.protocol.flydsl_program import Address, LauncherCall
from maxagent.judge.worker.flydsl import ir

_LOWERING = "convert-fly-to-rocdl"  # After it and one clean-up, control flow is still structured.
_KERNEL_LINE = re.compile(r'"kernel\.py":(\d+)')


class CompilerComplaint(Exception):
    """LLVM printed an error and went on, so what it made cannot be trusted."""


def choose_architecture(name: str) -> None:
    """Make FlyDSL trace and compile for this architecture, in place of asking a GPU."""
    os.environ["FLYDSL_GPU_ARCH"] = name


@contextlib.contextmanager
def calls_recorded(record: Callable[[LauncherCall], None], locate: Callable[[int], Address | None]) -> Iterator[None]:
    """Inside, calling a `@flyc.jit` function traces it and hands the call to `record`. Nothing is compiled or launched.

    `locate` finds the tensor that a pointer points into.
    """

    def intercept(self: Any, args: Any, kwargs: Any, *, execute: bool, return_compiled: bool = False) -> Any:
        if mlir.Context.current is not None:  # Another launcher is being traced, and calls this one.
            return self.func(*args, **kwargs)
        if execute:
            record(_traced(self, args, kwargs, locate))
        return self if return_compiled else None

    with mock.patch.object(jit_function.JitFunction, "_compile_or_execute", intercept):
        yield


def _traced(function: Any, args: Any, kwargs: Any, locate: Callable[[int], Address | None]) -> LauncherCall:
    """Trace one call of a `JitFunction`, by the steps that it takes itself before it compiles."""
    owner, args = function._split_self(args)
    bound = function._sig.bind(*args, **kwargs)
    bound.apply_defaults()
    function._resolve_arguments(bound.arguments)
    hints = function._effective_compile_hints()
    with jit_function._create_mlir_context() as context, CompilationContext.compile_hints(hints):
        traced = function._trace(context, function._sig, bound, owner, execute=False)
        if traced.extern_linked or traced.has_ktrace_buf:
            raise ir.Unsupported("linked bitcode and ktrace")
        jit_function.MlirCompiler.prepare(traced.module, backend=get_backend(), compile_hints=hints)
        text = traced.module.operation.get_asm(enable_debug_info=True, assume_verified=True)
    return LauncherCall(
        ir=re.sub(r'"[^"\n]*/kernel\.py"', '"kernel.py"', text),
        arguments=_encoded_arguments(traced.jit_args, locate),
        fast_math=[name for name in ("fast_fp_math", "unsafe_fp_math") if hints.get(name)],
        llvm_options=hints.get("llvm_options") or {},
    )


def _encoded_arguments(jit_arguments: Any, locate: Callable[[int], Address | None]) -> list[Address | str]:
    """The slots that the arguments fill in FlyDSL's calling convention, each as an address or as its bytes."""
    encoded: list[Address | str] = []
    for argument in jit_arguments:
        for slot_type, fill in c_abi_spec(argument):
            slot = slot_type()
            fill(argument, slot)
            raw = bytes(slot)
            # A launcher may take an address as a 64-bit integer.
            address = locate(int.from_bytes(raw, "little")) if len(raw) == 8 else None
            encoded.append(address or raw.hex())
    return encoded


class Compilation:
    """One call on its way through FlyDSL's own passes. What is interpreted is what goes on to be assembled."""

    def __init__(self, call: LauncherCall) -> None:
        self._llvm_options = call.llvm_options
        passes = get_backend().pipeline_fragments(compile_hints=dict.fromkeys(call.fast_math, True))
        interpreted_after = passes.index(_LOWERING) + 2
        self._later_passes = passes[interpreted_after:]
        self._context = jit_function._create_mlir_context()
        with self._context:
            self._module = mlir.Module.parse(call.ir)
            self._run(passes[:interpreted_after])
            self.lowered = _read_module(self._module)

    def assembly(self) -> str:
        """Compile to assembly, which needs no linker. This or `executable` can be called only once."""
        self._finish([*self._later_passes[:-1], "gpu-module-to-binary{format=isa}"])
        return str(jit_function._extract_isa_text(self._module.operation.get_asm(enable_debug_info=False)))

    def executable(self) -> Callable[[list[bytes]], None]:
        """Compile to a function that takes each argument's bytes and launches. It needs ROCm and a GPU."""
        launcher = next(view for view in self._module.body.operations if view.operation.name == "func.func")
        name = launcher.attributes["sym_name"].value
        self._finish(self._later_passes)
        artifact = CompiledArtifact(self._module, name)

        def launch(arguments: list[bytes]) -> None:
            slots = [ctypes.create_string_buffer(argument) for argument in arguments]
            artifact._get_func_exe()((ctypes.c_void_p * len(slots))(*map(ctypes.addressof, slots)))

        return launch

    def _finish(self, passes: list[str]) -> None:
        with self._context, llvm_options(self._llvm_options), _captured_standard_error() as printed:
            self._run(passes)
            if complaint := re.search(r"(?m)^.*\berror: (.*)", printed()):
                raise CompilerComplaint(complaint[1])

    def _run(self, passes: list[str]) -> None:
        jit_function._run_pipeline(self._module, passes, verifier=True, print_after_all=False)


def wait_for_device() -> None:
    """Block until the GPU has finished all that was launched on it."""
    if status := ctypes.CDLL("libamdhip64.so").hipDeviceSynchronize():
        raise RuntimeError(f"HIP reports error {status}")


@contextlib.contextmanager
def _captured_standard_error() -> Iterator[Callable[[], str]]:
    """Capture what C++ code prints to standard error. It yields a function that returns the text so far."""
    with tempfile.TemporaryFile() as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 2**20, 0).decode(errors="replace")
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _read_module(module: Any) -> ir.Module:
    """Turn a lowered MLIR module into plain data."""
    reader = _IrReader()
    launchers, kernels, lds_arrays = [], {}, {}
    for outer in map(reader.operation, module.body.operations):
        if outer.name == "func.func":
            launchers.append(outer.regions[0])
            continue
        for op in outer.regions[0].operations if outer.name == "gpu.module" else [outer]:
            if op.name == "gpu.func":
                kernels[op.word("sym_name")] = op.regions[0]
            elif op.name == "llvm.mlir.global" and op.integer("addr_space") == ir.LDS:
                lds_arrays[op.word("sym_name")] = ir.parse_type(op.attributes["global_type"]).nbytes
            else:
                raise ir.Unsupported(f"{op.name} outside a kernel")
    if len(launchers) != 1:
        raise ir.Unsupported("a module without exactly one launcher")
    return ir.Module(launchers[0], kernels, lds_arrays)


class _IrReader:
    """Copies MLIR's operations, and numbers their values in the order in which it meets them."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def operation(self, view: Any) -> ir.Operation:
        op = view.operation
        line = _KERNEL_LINE.search(str(op.location))
        regions = tuple(map(self._block, op.regions))
        return ir.Operation(
            name=op.name,
            operands=self._numbered(op.operands),
            operand_types=_types_of(op.operands),
            results=self._numbered(op.results),
            result_types=_types_of(op.results),
            attributes={name: str(op.attributes[name]) for name in op.attributes},
            regions=regions,
            line=int(line[1]) if line else 0,
        )

    def _block(self, region: Any) -> ir.Block:
        if len(region.blocks) > 1:
            raise ir.Unsupported("unstructured control flow")
        if not len(region.blocks):
            return ir.Block((), (), ())
        block = region.blocks[0]
        arguments = self._numbered(block.arguments)
        return ir.Block(arguments, _types_of(block.arguments), tuple(map(self.operation, block.operations)))

    def _numbered(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)


def _types_of(values: Any) -> tuple[str, ...]:
    return tuple(str(value.type) for value in values)
