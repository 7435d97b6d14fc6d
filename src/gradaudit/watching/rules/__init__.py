"""The rules of a training loop, one in each file. ``table.py`` lists them."""
