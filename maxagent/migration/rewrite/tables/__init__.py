"""PyTorch's operators and their JAX forms. To add an operator, add a row to the table for its family:

    elementwise.py      arithmetic, comparisons and other functions of each element
    reductions.py       sums, extremes, variances and norms
    linear_algebra.py   products, decompositions and Fourier transforms
    shapes.py           reshaping, joining and splitting
    indexing.py         gathering, scattering, masking and sorting
    creation.py         new tensors
    sampling.py         random tensors and initialisers
    conversions.py      changes of dtype and device
    functional.py       `torch.nn.functional` and `torch.nn.utils`
    modules.py          layers, and the methods of `nn.Module`
    training.py         optimisers, data loaders and distributed training
    parallel.py         FSDP and tensor parallelism
    autocast.py         mixed precision
    runtime.py          devices, compilers and other switches that JAX does without
    libraries.py        the plumbing of included libraries
    constants.py        names that are not called, such as `torch.float16`

Most rows are a `Rule`: the operator's names, its signature in PyTorch, and a template of the JAX code.

    Rule("tril", "input, diagonal=...", "jnp.tril(input, k=diagonal)")

This turns `torch.tril(x)` into `jnp.tril(x)`, and `x.tril(1)` into `jnp.tril(x, k=1)`. It covers `x.tril_()` as well.
An operator may have several rows, and the first that fits a call wins, so a special case comes first:

    Rule("unsqueeze", "input, dim", "input[None]", when=equals("dim", "0"))
    Rule("unsqueeze", "input, dim", "jnp.expand_dims(input, dim)")

Where JAX has no short equivalent, write a function in the support library, `migration/emitted/support/`, and call it
as `support.NAME` in the template. If it has PyTorch's own signature, a `Rename` is enough:

    Rename("torch.cdist", "cdist")

`rule.py` defines both kinds of row in full, `conditions.py` has the shared conditions, and `table.py` looks rows up.
Each row needs a case in `tests/migration/rewrite/operator_cases.txt`. If the operator returns a view of its input, list
it in `aliasing/view_operators.py` too.
"""
