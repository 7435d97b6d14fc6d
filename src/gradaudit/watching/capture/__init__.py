"""Keeps each step's batch for a moment, and writes the step to disk if it turns out bad."""
