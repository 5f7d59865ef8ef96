"""Starts the plugin in each process, once the host has passed a check, or steps aside."""
