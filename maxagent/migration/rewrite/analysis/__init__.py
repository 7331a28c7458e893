"""Static analysis of a PyTorch project: what each name refers to, and what kind of value each expression has.

The other layers mostly use these four modules, each of which builds on those before it:

    syntax.py    small questions about libcst nodes
    scopes.py    `SourceFile` and `Scope`: one file's tree, and the names that it binds
    project.py   `Project`: what a name refers to across files (helped by `reaching.py` and `import_guards.py`)
    values.py    `Values`: the tags of an expression, as observed where it ran and as inferred where it did not

`inference.py` does the inferring, with the types of `kinds.py`. `annotations.py`, `names.py`, `uses.py`,
`receivers.py`, `call_sites.py` and `members.py` each give it one sort of evidence.

Three more analyses build on `Values`: `randomness.py`, `training_steps.py` and `integers/`.
"""
