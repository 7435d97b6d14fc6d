"""Reports and findings as plain data. Nothing here imports torch."""
