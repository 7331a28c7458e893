"""From a whole model to its hot spots, and from their kernels back into the model.

Start reading at `api.profile` and `api.optimize`. Each layer imports only from those below it:

    api.py           `profile` and `optimize`
    profiling.py     where a subject spends its time
    patch_check.py   whether a patched model is right, and how fast it is
    patching.py      a model's source with kernels called from it
    subject.py       what the user named: a migrated model or a workload
    children.py      running an entry, confined or on the device
    entries.py       the calls into worker/, which alone imports jax
    protocol/        the types that cross the process boundary
    emitted/         the code that a patch copies into the user's project
"""
