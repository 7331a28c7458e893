"""The plain types that pass between maxagent and its workers: requests, replies and verdicts."""
