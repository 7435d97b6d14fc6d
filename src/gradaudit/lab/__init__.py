"""The zero-loss result of Elon Litman, reproduced on toy state in the lab's own models."""

from gradaudit.lab.transitions import life_step, rotate_cycle
from gradaudit.lab.zero_loss_term import phantom_identity, zero_loss

__all__ = ["life_step", "phantom_identity", "rotate_cycle", "zero_loss"]
