"""Marks each prompt as it is sent: whether its answer is given, and where its rollouts stop."""

import json
from typing import Any

import torch
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver.queue_order import keep_given_rows_in_place
from verl_opd.training.run import TrainingRun


def watch_dispatch(agents: Any, buffer: ReplayBuffer, run: TrainingRun[KVBatchMeta], spec: RunSpec) -> None:
    """New prompts, refills, those of a resume and those of a validation all pass through this one call."""
    dispatch = agents.generate_sequences

    def dispatch_with_marks(prompts: TensorDict) -> object:
        if "validate" in prompts:
            if spec.given:
                run.dispatch_validation()
            return dispatch(prompts)
        if spec.given:
            rows = zip(prompts["uid"], prompts["raw_prompt"], prompts[spec.given.column], strict=True)
            texts = {uid: json.dumps(text, sort_keys=True, default=lambda _: None) for uid, *text in rows}
            prompts[batch_layout.GIVEN] = torch.tensor(run.dispatch(texts), dtype=torch.long)[:, None]
        if run.horizon:
            prompts[batch_layout.HORIZON] = torch.tensor(run.horizon.limits(len(prompts)))
        return dispatch(prompts)

    if run.given or run.horizon:
        agents.generate_sequences = dispatch_with_marks
    if run.given and run.given.are_sent_ahead:
        keep_given_rows_in_place(buffer, run.given.in_flight)
