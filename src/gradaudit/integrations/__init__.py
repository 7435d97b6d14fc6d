"""Callbacks that put a watch on a training framework, and the plugin for pytest."""
