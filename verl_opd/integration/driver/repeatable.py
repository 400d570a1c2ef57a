"""Under `trainer.seed`, keeps the order in which episodes happen to start and end out of the result."""

from collections import Counter
from typing import Any

import torch
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from verl_opd.integration.batch import batch_layout
from verl_opd.training.host import Loop, Metrics


def number_prompts(agents: Any, loop: Loop) -> None:
    """Gives each prompt its step and its place in that step, from which its answers' seeds follow."""
    dispatch, sent = agents.generate_sequences, Counter[tuple[int, bool]]()

    def dispatch_with_places(prompts: TensorDict) -> object:
        turn = loop.step, "validate" in prompts
        places = range(sent[turn], sent[turn] + len(prompts))
        sent[turn] = places.stop
        prompts[batch_layout.PLACE] = torch.tensor([(*turn, place) for place in places])
        return dispatch(prompts)

    agents.generate_sequences = dispatch_with_places


def sample_rows_as_sent(buffer: Any) -> None:
    """verl lists a batch's rows as they ended. That order decides the mini-batches, and how sums are rounded."""
    sample = buffer.sample

    def sample_in_order(*arguments: Any, **options: Any) -> tuple[KVBatchMeta, Metrics]:
        batch, metrics = sample(*arguments, **options)
        # TransferQueue lists the prompts in the order in which they were sent.
        places = {uid: place for place, uid in enumerate(buffer.prompt_global_steps[batch.partition_id])}
        parts = [key.rsplit("_", 2) for key in batch.keys]
        order = [(places.get(uid, len(places)), int(episode), int(output)) for uid, episode, output in parts]
        batch.reorder(sorted(range(len(order)), key=order.__getitem__))
        return batch, metrics

    if hasattr(buffer, "prompt_global_steps"):  # a user's own sampler may keep no such list
        buffer.sample = sample_in_order
