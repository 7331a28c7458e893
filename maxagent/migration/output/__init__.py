"""The report and the parity tests that are left in `OUT`."""
