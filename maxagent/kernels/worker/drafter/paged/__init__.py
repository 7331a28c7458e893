"""Attention whose keys and values lie in pages of a cache, which a table lists for each sequence.

`reading` finds such attentions in a graph, with `factors` to follow their axes and `pages` to read their gathers.
`kernel` joins those that are alike into one call, `writer` writes it, and `runtime` is copied into the draft.
"""
