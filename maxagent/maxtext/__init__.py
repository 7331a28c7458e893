"""Handing a migrated decoder on to MaxText: its config, its checkpoint, and proof that the logits are the same.

Start reading at `api.maxtext`. Each layer imports only from those below it:

    api.py          `maxtext`, which says in what order the steps run
    inputs.py       finding the model's class, its weights and MaxText's environment
    folder.py       the files of the result
    entries.py      the calls into worker/, which alone imports JAX and Orbax
    fit.py          what MaxText's settings are for a model, or which parts have none
    reference.py    MaxText's arithmetic in NumPy, which finds the parts that compute something else
    layout.py       where each parameter goes
    protocol.py     the types that cross the process boundary
    emitted/        what is copied into the result, and runs in MaxText's environment

All of it follows MaxText 0.2.7, and `evals/post_training/maxtext.py` holds it to that release.
"""
