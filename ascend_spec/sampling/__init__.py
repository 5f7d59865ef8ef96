"""Implements the Python API, on torch alone: drafting, verification and the TP-to-SP split."""
