"""Holds a checkpoint against the report of the run that is said to have made it."""
