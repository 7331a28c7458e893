from hypothesis import given
from hypothesis import strategies as st

from maxagent.recipes.builders import builders_of


def built(builder):
    namespace = {}
    exec(builder, namespace)
    return namespace["build_model"]()


def test_a_builder_keeps_only_what_its_model_needs():
    examples = """
import absent_package
from fractions import Fraction
from decimal import Decimal, getcontext

def tokens():
    return absent_package.tokens()

def examples(*, rngs=None):
    '''Two models.'''
    size = 3
    ids = tokens()
    yield Decimal(size), (ids,), {}
    half = Fraction(size, 6)
    yield half, (ids,), {}
    raise AssertionError
"""
    first, second = builders_of(examples)
    assert (built(first), built(second)) == (3, 0.5)
    assert first == "from decimal import Decimal\n\ndef build_model():\n    size = 3\n    return Decimal(size)\n"


def test_a_file_without_yields_has_no_builders():
    assert builders_of("def examples():\n    return []\n") == builders_of("") == []


NAMES = st.sampled_from("abc")
STATEMENTS = st.one_of(
    st.builds("{} = [*{}, {}]".format, NAMES, NAMES, st.integers(0, 9)),
    st.builds("{}.append({})".format, NAMES, st.integers(0, 9)),
    st.builds("{}[0] = len({})".format, NAMES, NAMES),
    st.builds("{} += {}".format, NAMES, NAMES),
    st.builds("{} = {}".format, NAMES, NAMES),
    st.builds("unused = {}.append(7)".format, NAMES),
    st.builds("yield list({}), (), {{}}".format, NAMES),
    st.builds("for size in (4, 5):\n        yield [size, *{}], (), {{'first': size == 4}}".format, NAMES),
    st.builds("example = list({}), (), {{}}\n    yield example".format, NAMES),
)


@given(st.lists(STATEMENTS, max_size=12))
def test_each_builder_gives_the_first_model_of_its_yield(statements):
    lines = ["a, b, c = [1], [2], [3]", *statements, "yield a + b + c, (), {}"]
    source = "def examples():\n" + "".join(f"    {line}\n" for line in lines)
    namespace = {}
    exec(source, namespace)
    expected = [model for model, _, keywords in namespace["examples"]() if keywords.get("first", True)]
    assert [built(builder) for builder in builders_of(source)] == expected
