"""Mends of the hosts' own faults. `traits` has the releases of those that not all need."""
