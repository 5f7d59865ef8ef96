"""Runs in the process that takes requests: the API server, or a script with `LLM`."""
