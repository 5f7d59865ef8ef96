"""Vocabulary-wide tensor work: back ends behind the interface in `interface.py`."""
