"""Checks on a running training loop."""
