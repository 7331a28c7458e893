"""The call that `recipe` makes across the process boundary. Its body runs in a confined child."""

from maxagent import sandbox
from maxagent.recipes.protocol import CausalModel, NoCausalModel, OldSupport, ProbeRequest


@sandbox.entry()
def find_causal_model(request: ProbeRequest) -> CausalModel | NoCausalModel | OldSupport:
    """Try each builder's model, and describe the first that is a causal language model."""
    from maxagent.recipes.worker import probing

    return probing.find_causal_model(request)
