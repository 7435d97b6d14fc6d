"""The checks of a training loop that need no tape."""
