"""A workload or a kernel together with the user's files that it imports.

`search.with_imports` finds those files without running any, and appends a copy of them to the source as one line, the
*record*. From there on a source is one text, as ever. So the cache, the store's fingerprints, a resumed run and a
cluster's nodes all get the very code that was read, and no child needs to read the user's folders.
"""
