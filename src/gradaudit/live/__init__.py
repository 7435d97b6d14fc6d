"""Auditing inside someone else's code, for the watch and for the pytest plugin."""
