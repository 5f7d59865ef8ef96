"""Runs one decoding step, independently of any host. Adapters translate to and from its types."""
