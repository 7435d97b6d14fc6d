"""Callbacks that put a watch on a training framework."""
