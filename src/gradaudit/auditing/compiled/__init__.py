"""Runs compiled code, which no tape can record, and holds it against the eager code that was."""
