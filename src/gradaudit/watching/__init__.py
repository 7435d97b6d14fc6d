"""Checks on a running training loop. ``monitor.py`` has the order of events."""
