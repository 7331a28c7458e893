"""`maxagent plan`: each device's memory for a migrated model on a slice. `api.py` is the way in."""
