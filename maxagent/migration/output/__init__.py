"""What a migration gives its user besides the code.

`conclusion.py` and `statuses.py` draw the result, whose types are in `result.py`. `report_contents.py` and
`report_text.py` make the report of it, and `parity_export.py` writes the tests.
"""
