"""How many prompts are sent, so that the async modes stay as far ahead after a resume as they were before it."""

from verl_opd.config.loop import LoopSpec
from verl_opd.training.host import Loop


def steps_of_the_latest(count: int, loop_spec: LoopSpec, loop: Loop) -> list[int]:
    """The steps that the prompts which are being sent are meant for. The async modes send them some batches ahead."""
    if not loop_spec.is_async:
        return [loop.step] * count
    waiting = len(loop.queued_prompts())
    return [loop.step + place // loop_spec.batch_size for place in range(waiting - count, waiting)]


class PromptWindow:
    def __init__(self, loop_spec: LoopSpec, loop: Loop) -> None:
        self._loop_spec, self._loop = loop_spec, loop
        self._restored = 0  # prompts from a checkpoint, which stand in for as many new ones

    def note_restored(self) -> None:
        self._restored = len(self._loop.queued_prompts())

    def fill(self) -> None:
        self._send(self._loop_spec.prompts_ahead)

    def send_batch(self) -> None:
        """A run that stopped in mid-step has queued that step's prompts already. More would make rollouts staler."""
        self._send(self._loop_spec.batch_size)

    def _send(self, wanted: int) -> None:
        queued = min(wanted, self._restored)
        self._restored -= queued
        if wanted > queued:
            self._loop.send_prompts(wanted - queued)
