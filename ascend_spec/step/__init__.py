"""One decoding step, with no host in it. The adapters translate to and from these types."""
