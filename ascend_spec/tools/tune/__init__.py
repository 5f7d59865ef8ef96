"""Measures ways to draft on one engine, and recommends among them."""
