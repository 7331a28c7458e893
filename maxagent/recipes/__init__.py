"""`maxagent recipe`: Tunix scripts that post-train a migrated causal language model.

api.py         `recipe`
builders.py    each example's model, as a function that builds it
files.py       the files that go into `OUT`
entries.py     the call into worker/, which finds out how a model gives its logits
emitted/       the scripts, and the package `tunix_recipe` that they share
"""
