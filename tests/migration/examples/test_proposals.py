"""The record of the examples that a model proposed."""

from maxagent.migration import ProposedExamples
from maxagent.migration.examples.proposals import recorded_in, with_proposals

PROPOSED = [ProposedExamples("model-1.5", ["A(), (), {}", "B(), (), {}"]), ProposedExamples("other", ["C(), (), {}"])]


def test_a_manifest_of_an_earlier_release_gives_the_proposals_under_its_comments():
    examples = with_proposals(None, PROPOSED)
    manifest = {"examples": {"source": examples.source, "origin": examples.origin, "is_users": False}}
    assert recorded_in(manifest) == list(examples.proposals) == PROPOSED
    assert recorded_in(manifest | {"proposals": [{"model": "other", "examples": ["C(), (), {}"]}]}) == PROPOSED[1:]
