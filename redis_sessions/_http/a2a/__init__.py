"""A2A, as a translation of runs. Only `--a2a` imports it, as it needs the A2A SDK."""
