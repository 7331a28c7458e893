"""AMD's own kernels in our interpreter, as they are and with faults planted in their lowered IR.

python evals/amd/amd_kernels.py FLYDSL_CHECKOUT [CASE...]
"""

import dataclasses
import sys
import time
from collections import Counter

import numpy as np
import torch
from amd_cases import CASES

from maxagent.judge.worker.flydsl import internals, recording
from maxagent.judge.worker.flydsl.interpreter.control import BARRIERS
from maxagent.judge.worker.flydsl.interpreter.machine import RunOptions, execute
from maxagent.judge.worker.flydsl.interpreter.rocdl import name_of
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported

# Of the largest error, over the size of the element plus that of a typical one. An integer may round the other way.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "int8": 3e-2, "int32": 0}
FAULTS_OF_A_KIND = 4
SPARE = 10**9  # Numbers for the values that a fault adds.


def replaced(block, target, replacement):
    operations = []
    for operation in block.operations:
        if operation is target:
            operations += replacement
        else:
            regions = tuple(replaced(region, target, replacement) for region in operation.regions)
            operations.append(dataclasses.replace(operation, regions=regions) if regions else operation)
    return dataclasses.replace(block, operations=tuple(operations))


def shifted(op, position, amount):
    kind = op.operand_types[position]
    step = Operation("arith.constant", (), (), (SPARE,), (kind,), {"value": f"{amount} : {kind}"}, (), 0)
    moved = Operation("arith.addi", (op.operands[position], SPARE), (kind, kind), (SPARE + 1,), (kind,), {}, (), 0)
    operands = tuple(SPARE + 1 if place == position else operand for place, operand in enumerate(op.operands))
    return [step, moved, dataclasses.replace(op, operands=operands)]


def faults(module):
    """Up to a few of each kind, spread through the kernel."""
    found = {"dropped barrier": [], "shifted index": [], "swapped MFMA operands": []}
    for op in (operation for kernel in module.kernels.values() for operation in kernel.walk()):
        if name_of(op) in BARRIERS:
            found["dropped barrier"].append((op, []))
        elif op.name == "rocdl.raw.ptr.buffer.load":
            found["shifted index"].append((op, shifted(op, 1, 4)))
        elif "mfma" in op.name and op.operand_types[0] == op.operand_types[1]:
            swapped = dataclasses.replace(op, operands=(op.operands[1], op.operands[0], *op.operands[2:]))
            found["swapped MFMA operands"].append((op, [swapped]))
    for kind, places in found.items():
        for number, (op, replacement) in list(enumerate(places, 1))[:: -(-len(places) // FAULTS_OF_A_KIND) or 1]:
            kernels = {name: replaced(kernel, op, replacement) for name, kernel in module.kernels.items()}
            yield kind, f"{number} of {len(places)}", dataclasses.replace(module, kernels=kernels)


def examine(name, caught, planted):
    architecture, build = CASES[name]
    internals.choose_architecture(architecture)
    torch.manual_seed(0)
    inputs, workload, expected = build()
    program, specs = recording.record(workload, inputs)
    (module,) = (internals.Compilation(call).lowered for call in program.calls)
    raw = [tensor.contiguous().view(-1).view(torch.uint8).numpy() for tensor in inputs]

    def run(module):
        outcome, errors, matches = execute(program, [module], raw, architecture, RunOptions()), [], True
        for address, spec, wanted in zip(program.outputs, specs, expected, strict=True):
            actual = outcome.read(address, spec.nbytes)[0].view(spec.numpy_dtype).astype(np.float64)
            wanted = wanted.double().numpy().reshape(-1)
            errors.append(np.max(np.abs(actual - wanted) / (np.abs(wanted) + np.sqrt(np.mean(wanted**2)))))
            matches &= errors[-1] <= TOLERANCES[spec.dtype]
        return matches, np.max(errors), outcome.findings

    start = time.process_time()
    matches, error, findings = run(module)
    print(f"{name} ({architecture}): {'matches' if matches else 'DIFFERS'}, error {error:.1e}, ", end="")
    print(
        f"{time.process_time() - start:.2f} s",
        *(f"\n    {finding.severity}: {finding}" for finding in findings.values()),
    )
    for kind, place, faulty in faults(module) if matches and not findings.of("error") else ():
        still_matches, _, new_findings = run(faulty)
        is_caught = not still_matches or bool(new_findings.of("error"))
        caught[kind] += is_caught
        planted[kind] += 1
        if not is_caught:
            print(f"    passes: {kind} {place}")
    return matches and not findings.of("error")


def main(checkout, *names):
    sys.path.insert(0, checkout)
    caught, planted, matching = Counter(), Counter(), 0
    for name in names or CASES:
        try:
            matching += examine(name, caught, planted)
        except Unsupported as error:
            print(f"{name}: unverified, because of {error}")
    print(f"{matching} of {len(names or CASES)} match, with no error found")
    for kind in planted:
        print(f"{kind}: {caught[kind]} of {planted[kind]} caught")


if __name__ == "__main__":
    main(*sys.argv[1:])
