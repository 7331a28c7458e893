"""Code that `gradients.py` appends to users' files. It is read as text, and never imported."""
