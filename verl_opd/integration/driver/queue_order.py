"""Keeps given answers in the step that they were chosen for, in the async modes."""

from collections.abc import Set
from itertools import takewhile
from typing import Any


def keep_given_rows_in_place(buffer: Any, given_prompts: set[str]) -> None:
    """No prompt overtakes a given one that was sent before it. `given_prompts` has the uids of those in flight.

    verl sorts finished prompts by the step at which they were sent, and breaks ties by chance. At the start of a run
    and after a resume, several batches are sent at the same step.
    """
    finished = getattr(buffer, "_sampleable_terminal_keys", None)
    if finished is None:  # a user's own sampler
        return

    def finished_in_order(partition: str, eviction_reasons: Any) -> Set[str]:
        ready: set[str] = finished(partition, eviction_reasons)
        if partition != "train":
            return ready
        given_prompts.intersection_update(buffer.pending_keys[partition] | buffer.running_keys[partition])
        # TransferQueue lists the prompts in the order in which they were sent.
        ahead = takewhile(lambda uid: uid not in given_prompts, buffer.prompt_global_steps[partition])
        return dict.fromkeys(uid for uid in ahead if uid in ready).keys()

    buffer._sampleable_terminal_keys = finished_in_order
