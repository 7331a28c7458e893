"""The plain types and names that maxagent and its workers share."""
