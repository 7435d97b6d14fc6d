"""The zero-loss result of Elon Litman, reproduced on toy state in the lab's own models."""

from gradaudit.lab.transitions import life_step, rotate_cycle
from gradaudit.lab.zero_loss_term import phantom_identity, zero_loss
from gradaudit.tape.origin import mark_as_user_code

__all__ = ["life_step", "phantom_identity", "rotate_cycle", "zero_loss"]

# The lab's terms are what the audit is meant to catch.
mark_as_user_code(__name__)
