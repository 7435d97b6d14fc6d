"""The gradaudit command. Its modules import torch only inside a command."""
