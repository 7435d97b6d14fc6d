"""Holds one training step against another that should be the same."""
