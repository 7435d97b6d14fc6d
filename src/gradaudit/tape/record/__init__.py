"""Writes the tape while the observed code runs."""
