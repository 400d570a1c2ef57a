"""What a run writes down for the selftest, in its run folder."""

from pathlib import Path

import msgspec

from verl_opd.runs.folder import RunFolder
from verl_opd.runs.resume import Checkpoint


class Answer(msgspec.Struct):
    """One row of an update. Each list of log-probs has a value for each token of the response."""

    prompt: list[int]
    response: list[int]
    by_sampler: list[float]
    by_trainer: list[float]
    by_teacher: list[float]
    versions: list[int]  # the steps whose weights the sampler says that it had
    top_ids: list[list[int]]  # the teacher's, at each token


class Rank(msgspec.Struct):
    host: str
    device: str
    dtype: str  # that the student computes in
    versions: dict[str, str]
    kernel_errors: tuple[float, float] | None = None  # in values, and in gradients
    about_kernels: str = ""  # where they are worst, or why they were not compared


class Evidence:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder

    def add_ranks(self, ranks: list[Rank]) -> None:
        (self.folder / "ranks.msgpack").write_bytes(msgspec.msgpack.encode(ranks))

    def add_answers(self, step: int, answers: list[Answer]) -> None:
        (self.folder / f"answers_{step}.msgpack").write_bytes(msgspec.msgpack.encode(answers))

    @property
    def has_ranks(self) -> bool:
        return (self.folder / "ranks.msgpack").exists()

    def ranks(self) -> list[Rank]:
        return msgspec.msgpack.decode((self.folder / "ranks.msgpack").read_bytes(), type=list[Rank])

    def answers(self, step: int) -> list[Answer]:
        return msgspec.msgpack.decode((self.folder / f"answers_{step}.msgpack").read_bytes(), type=list[Answer])

    def metrics(self, step: int) -> dict[str, float]:
        return next(each.metrics for each in RunFolder(self.folder).steps() if each.step == step)

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"global_step_{step}")
