"""The new code for each kind of statement and expression. `rewriter.py` says which node goes to which handler.

Statements:
    files.py            a whole file
    imports.py          PyTorch's imports out, and JAX's in
    definitions.py      classes and functions
    blocks.py           runs of statements, with their comments
    statements.py       assignments, returns and other simple statements
    gradients.py        `no_grad` and PyTorch's other modes
    training.py         `loss.backward()`
    decoding.py         a loop that calls a model on a growing sequence

Expressions:
    calls.py            every call
    operators.py        a call that a row of `tables/` translates
    dispatch.py         a call on a value of unknown type
    references.py       names and attributes
    subscripts.py       indexing
    one_rank.py         torchrun's variables and the collectives, in a project that shards
    binary.py           Python's operators

In-place writes, as `aliasing/` planned them:
    in_place.py         the value that a write leaves
    views.py            taking views, and putting them back
    writing_calls.py    moving a call that writes to a line of its own
    writing_scopes.py   what a function or a loop needs around its body

Dtypes:
    promotion.py        where PyTorch and JAX promote differently
    widths.py           operands and dtypes in 64 bits
    wide_calls.py       calls in 64 bits
    autocast.py         mixed precision
    floating.py         whether a value holds floats for every caller
    operands.py         whether it has axes, or may hold integers
"""
