"""Every rule of the watch. The order is only that of reports."""

from gradaudit.watching.rules.discarded_batch import DiscardedBatch
from gradaudit.watching.rules.frozen_moved import FrozenMoved
from gradaudit.watching.rules.gradient_changed import GradientChanged
from gradaudit.watching.rules.idle_rows import IdleRows
from gradaudit.watching.rules.lost_update import LostUpdate
from gradaudit.watching.rules.misplaced_clip import MisplacedClip
from gradaudit.watching.rules.never_trained import NeverTrained
from gradaudit.watching.rules.non_finite import NonFinite
from gradaudit.watching.rules.protocol import Rule
from gradaudit.watching.rules.ranks_disagree import RanksDisagree
from gradaudit.watching.rules.repeated_update import RepeatedUpdate
from gradaudit.watching.rules.scale_not_removed import ScaleNotRemoved
from gradaudit.watching.rules.stale_weights import StaleWeights
from gradaudit.watching.rules.state_lost import StateLost
from gradaudit.watching.rules.uneven_mean import UnevenMean
from gradaudit.watching.rules.untrained_term import UntrainedTerm
from gradaudit.watching.rules.unused_backward import UnusedBackward
from gradaudit.watching.rules.weights_changed import WeightsChanged
from gradaudit.watching.rules.wrong_update import WrongUpdate

RULES: tuple[type[Rule], ...] = (
    NonFinite,
    GradientChanged,
    RanksDisagree,
    WeightsChanged,
    RepeatedUpdate,
    DiscardedBatch,
    StaleWeights,
    WrongUpdate,
    NeverTrained,
    IdleRows,
    UnevenMean,
    MisplacedClip,
    ScaleNotRemoved,
    FrozenMoved,
    StateLost,
    UntrainedTerm,
    LostUpdate,
    UnusedBackward,
)
