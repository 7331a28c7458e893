"""Code of which exports hold a copy. It imports only the standard library, so the search uses it too."""

from pathlib import Path

REGIONS_FILE = Path(__file__).with_name("regions.py")
