"""Decides whether and how the plugin serves a config, and holds the ways to change the host."""
