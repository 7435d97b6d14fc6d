"""From a difference in a gradient to its line and its weights."""
