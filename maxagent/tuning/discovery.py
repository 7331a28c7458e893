"""Finding a function's knobs. Names suggest them, and tracing the function shows which of them have an effect."""

import re
from dataclasses import dataclass, replace

from maxagent.errors import InputError
from maxagent.judge import Judge
from maxagent.kernels.functions.calls import FunctionCall
from maxagent.kernels.functions.sources import Invocation, kernel_source
from maxagent.kernels.imports.record import imported_files, module_of
from maxagent.tuning import entries
from maxagent.tuning.children import ask, request_for
from maxagent.tuning.choices import NamedKnobs, choices_for
from maxagent.tuning.literals import Literal, LiteralFinder
from maxagent.tuning.protocol import Survey, SurveyRequest
from maxagent.tuning.thin_kernel import ThinKernel, Tunable, write_thin_kernel


@dataclass(frozen=True)
class Discovery:
    """Finds the knobs of one invocation of a function, on the inputs of the judge's workload."""

    call: FunctionCall
    invocation: Invocation
    named: NamedKnobs
    judge: Judge

    def thin_kernel(self) -> ThinKernel:
        """Raises `InputError` if the function cannot be traced, has no knob, or lacks one that the user has named."""
        plain = kernel_source(self.call, self.invocation)
        request = SurveyRequest(
            **vars(request_for(self.judge, plain)), module=self.call.module, function=self.call.function
        )
        survey = ask(entries.survey_kernel, request, self._failure)
        written = self._written(imported_files(plain), survey)
        arguments = self._in_arguments(survey)
        # Passing a value would override what is written in the files, and only that can become a patch.
        also_passed = [literal for literal in arguments if self._must_be_passed(literal, survey, written)]
        tunables = self._effective(written, also_passed, survey) if written else []
        if not any(not tunable.is_argument for tunable in tunables):
            tunables = self._effective([], arguments, survey)
        self._require_named(tunables, [*written, *arguments])
        if not tunables:
            raise InputError(
                f"No block size of {self.call.name} was found that changes its program. Name one with --knob, as in "
                "--knob rows=128,256. If it calls another kernel, tune that, or pass its blocks by keyword. The "
                "constants of an installed package cannot be tuned, but those of a checkout can."
            )
        return write_thin_kernel(self.call, self.invocation, tunables, survey.arguments)

    def _written(self, files: dict[str, str], survey: Survey) -> list[Literal]:
        """The literals in the user's functions that ran, and outside functions in the files that those may read."""
        ran = [text for path, text in files.items() if survey.functions.get(module_of(path))]
        words = {word for text in ran for word in re.findall(r"\w+", text)}
        literals = []
        for path, text in files.items():
            module = module_of(path)
            if module in survey.functions and (text in ran or module.rpartition(".")[2] in words):
                literals += LiteralFinder(path, self.named).in_module(text, survey.functions[module])
        return literals

    def _in_arguments(self, survey: Survey) -> list[Literal]:
        return [
            literal
            for keyword, value in survey.arguments.items()
            for literal in LiteralFinder(keyword, self.named).in_argument(keyword, value.code)
        ]

    def _must_be_passed(self, literal: Literal, survey: Survey, written: list[Literal]) -> bool:
        is_only_here = literal.label in self.named and all(other.label != literal.label for other in written)
        return survey.arguments[literal.place.file].is_given or is_only_here

    def _effective(self, written: list[Literal], passed: list[Literal], survey: Survey) -> list[Tunable]:
        """The literals that change the program, each with the choices at which it can be traced."""
        lengths = {length for spec in self.judge.task.full.inputs for length in spec.shape}
        tunables = []
        for literal in (*written, *passed):
            choices = self.named.get(literal.label) or choices_for(literal.value, lengths)
            if choices != [literal.value]:
                tunables.append(Tunable(literal, choices, is_argument=literal in passed))
        if not tunables:
            return []
        kernel = write_thin_kernel(self.call, self.invocation, tunables, survey.arguments)
        kept = ask(entries.try_choices, request_for(self.judge, kernel.source), self._failure).kept
        effective = []
        for name, tunable in kernel.knobs.items():
            value = tunable.literal.value
            choices = [choice for position, choice in enumerate(tunable.choices) if position in kept[name]]
            if any(choice != value for choice in choices):
                effective.append(replace(tunable, choices=choices))
        return effective

    def _require_named(self, tunables: list[Tunable], literals: list[Literal]) -> None:
        """A name may be that of a literal, or of a tuple or an argument that holds some."""
        for name, values in self.named.items():
            found = [literal for literal in literals if name == literal.label or (not values and _holds(name, literal))]
            if not found:
                labels = ", ".join(dict.fromkeys(tunable.literal.label for tunable in tunables)) or "none"
                raise InputError(
                    f"--knob names {name}, which is no argument of {self.call.name}, and no literal in the files of "
                    f"yours that it runs. These were found: {labels}."
                )
            is_held = any(values == [literal.value] for literal in found)
            if not is_held and not any(tunable.literal in found for tunable in tunables):
                raise InputError(
                    f"--knob names {name}, but at its other values {self.call.name} is the same program, or fails. "
                    "Give other values, or --grad if it is for the backward pass."
                )

    @property
    def _failure(self) -> str:
        return (
            f"{self.call.name} cannot be traced for {self.judge.target.name}: {{problem}}. Give it arguments "
            "with which it works, and by keyword a first value for each block size that has no default."
        )


def _holds(name: str, literal: Literal) -> bool:
    return literal.place.file.lower() == name or literal.label.startswith(f"{name}_")
