"""Reads the tape: runs its operations again, and differentiates them."""
