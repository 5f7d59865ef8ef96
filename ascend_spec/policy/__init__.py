"""Decides what to draft next, and says when acceptance has collapsed."""
