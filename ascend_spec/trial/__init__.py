"""Finds the back end that serves on this device, by trying each in a process of its own."""
