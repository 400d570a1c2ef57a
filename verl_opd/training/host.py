"""What a run asks of the framework that hosts it. The host keeps its loop, and tells the run of each event."""

from collections.abc import Callable, Mapping, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from verl_opd.objectives.logged import LoggedSums
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.runs.learning import Updates
from verl_opd.training.reports import AgentReport

Metrics = dict[str, float]
Batch = TypeVar("Batch", bound=Sized)  # the host's handle on some rows; the run only counts them and hands them back


@dataclass(frozen=True)
class UpdateInfo:
    """Where in the run an update is, which only the trainer knows."""

    teacher_coef: float = 1.0
    progress: float = 0.0
    ends_batch: bool = True  # `separate_async` sends each mini-batch by itself
    is_all_given: bool = False  # the passes that only the student's own answers need have not run
    step: int = 1

    @property
    def schedule(self) -> dict[str, float]:
        return {"progress": self.progress, "step": self.step}


@dataclass(frozen=True)
class RowCounts:
    """Rows that the host has made up to fill a batch are neither."""

    sampled: int
    given: int


class ScoredRows(Protocol):
    """A batch with what the ranks have learnt of each token."""

    @property
    def tokens(self) -> int: ...

    @property
    def taught_tokens(self) -> int: ...

    def total_teacher_kl(self) -> float: ...

    def sampler_mismatch_metrics(self) -> Metrics: ...

    def answer_metrics(self) -> Metrics: ...

    def metrics_by_teacher(self) -> Metrics: ...

    def alignment_metrics(self) -> Metrics: ...

    def logged(self) -> LoggedSums: ...

    def position_kl(self) -> PositionKL | None: ...

    def samples(self, split: str, count: int, tokenizer: object) -> list[Sample]: ...


class Agents(Protocol):
    def take_agent_reports(self, of_validation: bool) -> list[AgentReport]:
        """Raises if an agent worker has died."""


class Loop(Agents, Protocol):
    """Where the host's loop stands, and the way to and from its other processes."""

    @property
    def step(self) -> int:
        """The step that is under way. Before training, the last one that was done."""

    @property
    def batch_in_step(self) -> int: ...

    @property
    def scheduled_steps(self) -> int:
        """What the schedules span."""

    @property
    def last_step(self) -> int:
        """Earlier than `scheduled_steps` if the epochs run out."""

    @property
    def training_prompts(self) -> int: ...

    @property
    def validation_prompts(self) -> int: ...

    def resolved_config(self) -> dict[str, Any]: ...

    def timed(self, name: str) -> AbstractContextManager[object]: ...

    def queued_prompts(self) -> Mapping[str, bool]:
        """Those of training that were sent and are not yet in a batch, by uid, and whether each is finished."""

    def send_prompts(self, count: int) -> None:
        """The next ones of the training data."""

    def take_workers_warnings(self) -> list[str]: ...

    def listen_for_signals(self) -> None: ...

    def received_signal(self) -> str | None: ...


class Storage(Protocol):
    def data_position(self) -> object: ...

    def save(self, step: int, data_position: object | None) -> None:
        """Writes the weights, the place in the data, and the prompts in flight. None is the present place."""

    def load(self, checkpoint: Path, step: int, with_data_position: bool, with_prompts: bool) -> None:
        """Once training begins, the prompts that were in flight are all sampled again."""


class Engines(Protocol):
    """The rollout engines."""

    def wake(self, version: int) -> None:
        """Sends the student's weights to those that sample for training, and has them go on."""

    def rest(self) -> None:
        """Frees the memory of those that share the trainer's devices."""


class Ranks(Protocol[Batch]):
    """The student's ranks, with the teachers that run beside it."""

    @property
    def tokenizer(self) -> object: ...

    def require_alive(self) -> None:
        """Raises if a rank has died or does not answer."""

    def count_rows(self, batch: Batch) -> RowCounts: ...

    def rewards(self, batch: Batch) -> Mapping[str, list[float]]:
        """Of the sampled rows that have one, by the prefix of their metrics."""

    def filled_up(self, batch: Batch) -> AbstractContextManager[Batch]:
        """A validation batch with as many rows as the ranks can share."""

    def score_students_top(self, batch: Batch, waiting: Callable[[], None]) -> None:
        """Has the teachers on servers score the student's top k. The agents mask and report the rows that fail."""

    def score(self, batch: Batch, is_trained_on: bool) -> Mapping[int, str]:
        """Has the teachers score it. Gives the symptom of each whose output is broken."""

    def compare(self, batch: Batch) -> None:
        """Has the student read a scored batch, with no update."""

    def keep_old_policy(self) -> None:
        """Sets the weights aside for the step's later batches."""

    def take_updates(self) -> Updates:
        """What became of the updates since the last call."""

    def learnt_rows(self, batch: Batch) -> ScoredRows:
        """After `take_updates`."""

    def compared_rows(self, batch: Batch) -> ScoredRows:
        """Of a validation. In a run with no teacher, nothing has been compared."""


@dataclass(frozen=True)
class Host(Generic[Batch]):
    loop: Loop
    storage: Storage
    engines: Engines
    ranks: Ranks[Batch]
