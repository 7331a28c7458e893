"""The library that migrated code calls: layers and functions with PyTorch's layouts, names and defaults.

`maxagent.migration.support_library` copies the definitions that a project needs into one file, so top-level names
are unique across these modules, and nothing here imports the rest of maxagent.
"""
