"""Keeps recorded tensors within a budget: on their device, then on the host, then on disk."""
