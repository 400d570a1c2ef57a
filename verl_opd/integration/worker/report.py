"""What a rank tells the driver of its share of a batch."""

from dataclasses import dataclass, field

from torch import Tensor

from verl_opd.objectives.logged import LoggedSums
from verl_opd.runs.learning import Updates
from verl_opd.teachers.alignment.projection import Tally
from verl_opd.training.scores import RowId

# The columns of a row's record, which the trainer turns into metrics and samples.
# Those of the teachers are weighted means. Where there are several seats, each one's own follow.
SEAT_RECORD = ("disagreement", "topk_reverse_kl")
RECORD = ("log_probs", *SEAT_RECORD)


@dataclass
class RankReport:
    """A row without a live token has no entries."""

    broken_teachers: dict[int, str] = field(default_factory=dict)
    records: dict[RowId, Tensor] = field(default_factory=dict)  # [live tokens, RECORD]
    last_log_probs: dict[RowId, Tensor] = field(default_factory=dict)  # of the last epoch, if there are several
    tallies: dict[tuple[RowId, int], Tally] = field(default_factory=dict)  # by row and teacher, if bytes are compared
    fields: dict[RowId, dict[str, Tensor]] = field(default_factory=dict)  # for the functions of the whole batch
    logged: LoggedSums = field(default_factory=LoggedSums)
    updates: Updates = field(default_factory=Updates)
    top_ids: dict[RowId, Tensor] = field(default_factory=dict)  # the teacher's; only in a selftest
