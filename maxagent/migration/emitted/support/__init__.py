"""The library that migrated code calls: layers and functions with PyTorch's layouts, names and defaults.

`maxagent.migration.support_library` copies the definitions that a project needs into the package `nnx_support`. Each
folder or file here becomes one module there, and its docstring becomes that module's. So:

- Top-level names are unique across the library, and are imported by name.
- Nothing here imports the rest of maxagent.
- A name with a leading underscore is private to the library, whose modules may share it.
- A module imports only those before it in this order: `untranslated`, `dtypes`, `axes`, `explicit_axes`,
  `sharding`, `weights`, `module`, `ops`, `decoding`, `nn`, `export`, `optim`, `parallel`, `io`, `hf`.
"""
