"""Compares a command with and without the plugin, on real servers: `ascend-spec qualify`."""
