"""Runs in each worker. `v1` and `v2` hold what differs between the two model runners."""
