"""`maxagent doctor`. `api.py` inspects the installation, and starts the libraries through `entries.py`."""
