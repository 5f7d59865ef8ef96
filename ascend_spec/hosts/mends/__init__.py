"""Mends of the hosts' own faults. Each names the releases that need it, and goes with them."""
