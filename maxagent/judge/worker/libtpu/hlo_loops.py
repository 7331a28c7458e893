"""How many iterations a `while` in compiled HLO takes."""

import re

from maxagent.judge.worker.analysis.hlo import Computation, Instruction


def trip_count(loop: Instruction, caller: Computation, computations: dict[str, Computation]) -> int | None:
    """The count that XLA has noted, or that of a loop from one constant to another. It is None for any other loop."""
    if noted := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(noted[1])
    test, body = (computations[loop.called(role)[0]] for role in ("condition", "body"))
    try:
        initial_tuple = _origin(caller, loop.operands[0])
        return _counted_trips(test, body, [_origin(caller, name) for name in initial_tuple.operands])
    except (LookupError, ValueError):
        return None


def _counted_trips(test: Computation, body: Computation, initial_state: list[Instruction]) -> int:
    """Raises `LookupError` or `ValueError` unless the loop counts up from one constant to another in even steps."""
    *_, comparison = test.values()
    *_, next_state = body.values()

    def next_value(element: Instruction) -> Instruction:
        return _origin(body, next_state.operands[_tuple_index(element)])

    def constant(instruction: Instruction) -> int:
        is_state = instruction.opcode == "get-tuple-element"
        if is_state and _tuple_index(next_value(instruction)) == _tuple_index(instruction):
            instruction = initial_state[_tuple_index(instruction)]  # XLA passes it round the loop unchanged.
        if instruction.opcode != "constant":
            raise ValueError(f"{instruction.name} is not a constant")
        return int(instruction.arguments)

    counter, limit = (_origin(test, name) for name in comparison.operands)
    increment = next_value(counter)
    step = constant(_origin(body, increment.operands[1]))
    if "direction=LT" not in comparison.attributes or increment.opcode != "add" or step <= 0:
        raise ValueError("the loop does not count up")
    return len(range(constant(initial_state[_tuple_index(counter)]), constant(limit), step))


def _tuple_index(element: Instruction) -> int:
    return int(re.findall(r"index=(\d+)", element.attributes)[0])


def _origin(computation: Computation, name: str) -> Instruction:
    """The instruction that computes a value, before any copies and bitcasts of it."""
    instruction = computation[name]
    while instruction.opcode in ("copy", "bitcast"):
        instruction = computation[instruction.operands[0]]
    return instruction
