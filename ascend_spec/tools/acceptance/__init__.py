"""Measures how many drafts are accepted, and whether that pays: `ascend-spec acceptance`."""
