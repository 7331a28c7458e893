"""The child that runs the reference to learn the right outputs. No candidate is ever imported here."""

from pathlib import Path

import numpy as np

from maxagent.judge.protocol.arrays import ArraySpec, write_arrays
from maxagent.judge.protocol.files import INPUTS_FOLDER
from maxagent.judge.protocol.requests import ExpectRequest
from maxagent.judge.protocol.task import Expectation, ExpectedOutput
from maxagent.judge.worker.inputs.variants import DECISIVE, Variants
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.oracle.flaw import Flaw
from maxagent.judge.worker.oracle.guessing import refuse_guessable
from maxagent.judge.worker.oracle.reference import Arrays, Reference
from maxagent.judge.worker.oracle.tolerances import ToleranceFinder
from maxagent.judge.worker.oracle.varied_inputs import all_finite, vary


def expect(request: ExpectRequest) -> Expectation:
    """Write each variant's inputs and the reference's outputs on them, and return their tolerances."""
    file = WorkloadFile(request.seeded)
    usable: dict[str, list[ExpectedOutput]] = {}
    flaws: dict[str, str] = {}
    Path(INPUTS_FOLDER).mkdir()
    with file.at(request.sizes):
        reference = Reference(file, request.task.at(request.sizes), request.platform)
        drawn = reference.draw(0)
        cotangent_count = reference.signature.count_cotangents() if request.seeded.workload.grad else 0
        variants = Variants(reference.traced, drawn, request.seeded.secret, cotangent_count)
        writer = _VariantWriter(reference, variants, drawn, has_gradients=request.seeded.workload.grad)
        for variant in variants.names(lambda: "drawn" in usable):
            if usable and request.only_one_variant:
                break
            if not usable and variant not in DECISIVE:
                break  # The later variants only add to a decisive one, and none of those was of use.
            try:
                usable[variant] = writer.write(variant)
            except Flaw as flaw:
                flaws[variant] = str(flaw)
        if not usable:  # A kernel can still be timed on the inputs.
            write_arrays(Path(INPUTS_FOLDER), "drawn", drawn)
    return Expectation(
        variants=usable,
        flaw=flaws.get("drawn"),
        traced_flops=reference.flops,
        inputs_of_ones=[index for index in variants.floats if _is_all_ones(drawn[index])],
    )


def _is_all_ones(array: np.ndarray) -> bool:
    return array.size > 1 and bool((array == 1).all())


class _VariantWriter:
    """Writes the variants of one shape. The first that is of use is the usual one, from which later ones start."""

    def __init__(self, reference: Reference, variants: Variants, drawn: Arrays, *, has_gradients: bool) -> None:
        self._reference = reference
        self._variants = variants
        self._tolerances = ToleranceFinder(reference, variants, has_gradients=has_gradients)
        self._drawn = drawn
        self._usual_inputs: Arrays | None = None

    def write(self, variant: str) -> list[ExpectedOutput]:
        """Write one variant's inputs and precise outputs. Raises `Flaw` if they cannot tell right from wrong."""
        varied, on_chip = vary(self._reference, self._variants, variant, self._usual_inputs or self._drawn)
        expected = self._reference.run_precisely(varied.inputs)
        if not all_finite(expected):
            raise Flaw("the reference's output is not finite")
        tolerances = self._tolerances.find(variant, varied.inputs, expected, on_chip)
        del on_chip  # Outputs can be large, and the guesses need as much room again.
        if variant in DECISIVE:
            refuse_guessable(self._reference, varied, expected, tolerances)
        if self._usual_inputs is None:
            self._usual_inputs = varied.inputs
            self._tolerances.take_as_usual(expected, tolerances)
        write_arrays(Path(INPUTS_FOLDER), variant, varied.inputs)
        write_arrays(Path(), variant, expected)
        pairs = zip(expected, tolerances, strict=True)
        return [ExpectedOutput(spec=ArraySpec.of(output), tolerance=tolerance) for output, tolerance in pairs]
