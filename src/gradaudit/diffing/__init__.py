"""Comparing two checkpoints, a slice at a time."""
