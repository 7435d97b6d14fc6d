"""One module for each claim. Each has ``run(seed, ...) -> Result``."""
