"""Reading a model's replies."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.agents.answers import kernel_in
from maxagent.agents.prompting import fenced
from maxagent.kernels.imports.record import Imports, imports_of, packed, with_record
from maxagent.replies import BadAnswer, code_in, edited

SOURCE = "def workload(x):\n    if x:\n        a = f(x, 1)\n\n        b = g(a)\n    c = 2\n    return c\n"


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


@given(st.integers(0, 9), st.sampled_from([" ", "\t"]), st.sampled_from(["", " ", "\t"]), st.booleans())
def test_an_edit_applies_however_it_is_indented_and_spaced(depth, unit, trailing, keeps_blank):
    margin = unit * depth
    old = f"{margin}a = f( x,1 ){trailing}\n{chr(10) * keeps_blank}{margin}b = g(a)"
    result = edited(SOURCE, edit(old, f"{margin}for _ in x:\n{margin}    b = h(x)"))
    assert result == SOURCE.replace("a = f(x, 1)\n\n        b = g(a)", "for _ in x:\n            b = h(x)")


@given(st.text(alphabet="`x \n", max_size=30))
def test_any_text_comes_back_out_of_its_fence(text):
    source = f"mark\n{text}".rstrip()
    assert code_in(f"Words.\n{fenced(source)}\nMore.", "mark").split() == source.split()


@given(
    st.lists(
        st.sampled_from(
            ["<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE", "```", "```python", "c = 2", "workload = 1", ""]
        )
    )
)
def test_a_garbled_reply_is_an_error_or_a_real_change(lines):
    try:
        source = kernel_in("\n".join(lines), SOURCE)
    except BadAnswer:
        return
    assert ast.parse(source) and source != SOURCE


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        (edit("z = 9", "z = 8"), "0 times"),
        (edit("c", "d"), "2 times"),
        (edit("c = 2", "c = 2"), "changes nothing"),
        (edit("c = 2", "c = (2"), "syntax error"),
        (edit("c = 2", "c = 3") + "<<<<<<< SEARCH\nreturn c\n", "lacks"),
        ("```python\ndef workload(x):\n    return", "no closed"),
    ],
)
def test_an_edit_that_does_not_apply_says_why(reply, phrase):
    with pytest.raises(BadAnswer, match=phrase):
        kernel_in(reply, SOURCE)


@pytest.mark.parametrize("opening", ["<<<< SEARCH", "<<<<<<<  SEARCH", "2. <<<<<<< SEARCH", ""])
def test_an_edit_with_a_garbled_opening_is_not_dropped(opening):
    reply = edit("c = 2", "c = 3") + "\n" + edit("b = g(a)", "b = a").replace("<<<<<<< SEARCH", opening)
    with pytest.raises(BadAnswer, match="lacks"):
        kernel_in(reply, SOURCE)


def test_a_model_never_sees_what_a_kernel_imports_as_a_record_and_its_answer_keeps_that():
    imports = Imports(files={"helper.py": packed("SIZE = 8")})
    parent = with_record("import helper\nworkload = abs\n", imports)
    assert "__imports__" not in fenced(parent)
    assert imports_of(kernel_in("```python\nimport helper\ndef workload(x): return -x\n```", parent)) == imports
