"""One folder per built-in workload: `workload.toml`, `reference.py`, and `seed.py` or `seed_BACKEND.py`."""
