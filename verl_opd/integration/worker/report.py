"""What a rank tells the driver of its share of a batch."""

from dataclasses import dataclass, field

from torch import Tensor

from verl_opd.runs.learning import Updates
from verl_opd.teachers.alignment.projection import Tally
from verl_opd.training.scores import RowId

# The columns of a row's record, which the trainer turns into metrics and samples.
RECORD = ("log_probs", "disagreement", "topk_reverse_kl")


@dataclass
class RankReport:
    """A row without a live token has no entries."""

    broken_teachers: dict[int, str] = field(default_factory=dict)
    records: dict[RowId, Tensor] = field(default_factory=dict)  # [live tokens, RECORD]
    last_log_probs: dict[RowId, Tensor] = field(default_factory=dict)  # of the last epoch, if there are several
    tallies: dict[tuple[RowId, int], Tally] = field(default_factory=dict)  # by row and teacher, if bytes are compared
    updates: Updates = field(default_factory=Updates)
    top_ids: dict[RowId, Tensor] = field(default_factory=dict)  # the teacher's; only in a selftest
