"""The plain types and names that the optimizer and its workers share."""
