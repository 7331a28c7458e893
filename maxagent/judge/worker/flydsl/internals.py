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
_OWN_LINE = re.compile(r'"kernel\.py":(\d+)')


class CompilerComplaint(Exception):
    """LLVM printed an error and went on, so what it made cannot be trusted."""


def choose_architecture(name: str) -> None:
    os.environ["FLYDSL_GPU_ARCH"] = name


@contextlib.contextmanager
def calls_recorded(record: Callable[[LauncherCall], None], locate: Callable[[int], Address | None]) -> Iterator[None]:
    """Inside, calling a `@flyc.jit` function traces it, and neither compiles nor launches."""

    def intercept(self: Any, args: Any, kwargs: Any, *, execute: bool, return_compiled: bool = False) -> Any:
        if mlir.Context.current is not None:
            return self.func(*args, **kwargs)
        if execute:
            record(_traced(self, args, kwargs, locate))
        return self if return_compiled else None

    with mock.patch.object(jit_function.JitFunction, "_compile_or_execute", intercept):
        yield


def _traced(function: Any, args: Any, kwargs: Any, locate: Callable[[int], Address | None]) -> LauncherCall:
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
    arguments: list[Address | str] = []
    for argument in traced.jit_args:
        for kind, fill in c_abi_spec(argument):
            fill(argument, slot := kind())
            raw = bytes(slot)
            # A launcher may take an address as a 64-bit integer.
            address = locate(int.from_bytes(raw, "little")) if len(raw) == 8 else None
            arguments.append(address or raw.hex())
    return LauncherCall(
        ir=re.sub(r'"[^"\n]*/kernel\.py"', '"kernel.py"', text),
        arguments=arguments,
        fast_math=[name for name in ("fast_fp_math", "unsafe_fp_math") if hints.get(name)],
        llvm_options=hints.get("llvm_options") or {},
    )


class Compilation:
    """One call on its way through FlyDSL's own passes. What is interpreted is what goes on to be assembled."""

    def __init__(self, call: LauncherCall) -> None:
        self._options = call.llvm_options
        passes = get_backend().pipeline_fragments(compile_hints=dict.fromkeys(call.fast_math, True))
        middle = passes.index(_LOWERING) + 2
        self._later_passes = passes[middle:]
        self._context = jit_function._create_mlir_context()
        with self._context:
            self._module = mlir.Module.parse(call.ir)
            self._run(passes[:middle])
            self.lowered = _as_data(self._module)

    def assembly(self) -> str:
        """It needs no linker. A compilation can be finished only once, by this or by `executable`."""
        self._finish([*self._later_passes[:-1], "gpu-module-to-binary{format=isa}"])
        return str(jit_function._extract_isa_text(self._module.operation.get_asm(enable_debug_info=False)))

    def executable(self) -> Callable[[list[bytes]], None]:
        """It needs ROCm and a GPU, and takes each argument's bytes."""
        launcher = next(one for one in self._module.body.operations if one.operation.name == "func.func")
        name = launcher.attributes["sym_name"].value
        self._finish(self._later_passes)
        artifact = CompiledArtifact(self._module, name)

        def launch(arguments: list[bytes]) -> None:
            slots = [ctypes.create_string_buffer(one) for one in arguments]
            artifact._get_func_exe()((ctypes.c_void_p * len(slots))(*map(ctypes.addressof, slots)))

        return launch

    def _finish(self, passes: list[str]) -> None:
        with self._context, llvm_options(self._options), _standard_error() as printed:
            self._run(passes)
            if complaint := re.search(r"(?m)^.*\berror: (.*)", printed()):
                raise CompilerComplaint(complaint[1])

    def _run(self, passes: list[str]) -> None:
        jit_function._run_pipeline(self._module, passes, verifier=True, print_after_all=False)


def wait_for_device() -> None:
    if status := ctypes.CDLL("libamdhip64.so").hipDeviceSynchronize():
        raise RuntimeError(f"HIP reports error {status}")


@contextlib.contextmanager
def _standard_error() -> Iterator[Callable[[], str]]:
    with tempfile.TemporaryFile() as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 2**20, 0).decode(errors="replace")
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _as_data(module: Any) -> ir.Module:
    numbers: dict[Any, int] = {}

    def numbered(values: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
        values = list(values)
        return tuple(numbers.setdefault(one, len(numbers)) for one in values), tuple(str(one.type) for one in values)

    def block(region: Any) -> ir.Block:
        if len(region.blocks) > 1:
            raise ir.Unsupported("unstructured control flow")
        if not len(region.blocks):
            return ir.Block((), (), ())
        only = region.blocks[0]
        return ir.Block(*numbered(only.arguments), tuple(operation(one.operation) for one in only.operations))

    def operation(one: Any) -> ir.Operation:
        attributes = {name: str(one.attributes[name]) for name in one.attributes}
        line = _OWN_LINE.search(str(one.location))
        regions = tuple(map(block, one.regions))
        return ir.Operation(
            one.name, *numbered(one.operands), *numbered(one.results), attributes, regions, int(line[1]) if line else 0
        )

    hosts, kernels, lds = [], {}, {}
    for outer in (operation(one.operation) for one in module.body.operations):
        for one in outer.regions[0].operations if outer.name == "gpu.module" else [outer]:
            if one.name == "func.func" and one is outer:
                hosts.append(one.regions[0])
            elif one.name == "gpu.func":
                kernels[one.word("sym_name")] = one.regions[0]
            elif one.name == "llvm.mlir.global" and one.integer("addr_space") == ir.LDS:
                lds[one.word("sym_name")] = ir.parse_type(one.attributes["global_type"]).nbytes
            else:
                raise ir.Unsupported(f"{one.name} outside a kernel")
    if len(hosts) != 1:
        raise ir.Unsupported("a module without exactly one launcher")
    return ir.Module(hosts[0], kernels, lds)
