"""Put after a file that defines a `Model`, to give it JAXBench's interface.

Weights that start as zeros or ones become inputs, so that the judge can vary them.
"""

FILLED = []  # Their attribute names.


def _model():
    return globals()["Model"](*globals()["get_init_inputs"]())


def _filled(model):
    return [name for name in FILLED if hasattr(getattr(model, name, None), "shape")]


def create_inputs():
    model = _model()
    return *(getattr(model, name) if name in _filled(model) else None for name in FILLED), *globals()["get_inputs"]()


def workload(*inputs):
    model = _model()
    for name, weight in zip(FILLED, inputs, strict=False):
        if name in _filled(model) and weight is not None and getattr(model, name).size == weight.size:
            setattr(model, name, weight.reshape(getattr(model, name).shape))
    return model.forward(*inputs[len(FILLED) :])
