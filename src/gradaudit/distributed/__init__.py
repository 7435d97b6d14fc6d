"""What a watch does on one of several ranks. The core knows it only as ``watching/peers.py``."""
