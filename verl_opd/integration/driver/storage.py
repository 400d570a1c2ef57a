"""Saves and loads verl's part of a checkpoint."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import torch
import transfer_queue as tq
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from verl_opd.integration.driver.stored_rows import queued, queued_prompts
from verl_opd.integration.replacing import replaced
from verl_opd.runs.data_position import restore_position


class VerlStorage:
    def __init__(self, trainer: PPOTrainer, verls_save: Callable[[], None]) -> None:
        self._trainer, self._verls_save = trainer, verls_save

    def data_position(self) -> object:
        return copy.deepcopy(self._trainer.train_dataloader.state_dict())

    def save(self, step: int, data_position: object | None) -> None:
        trainer, keys = self._trainer, self._trainer.config.trainer
        with ExitStack() as stack:
            stack.enter_context(replaced(trainer, "global_steps", step))
            if data_position:
                loader = SimpleNamespace(state_dict=lambda: data_position)
                stack.enter_context(replaced(trainer, "train_dataloader", loader))
            # verl would delete the old weights before it is known that the new ones are sound.
            for key in ("max_actor_ckpt_to_keep", "max_critic_ckpt_to_keep"):
                if keys.get(key):
                    stack.enter_context(replaced(keys, key, None))
            self._verls_save()

    def load(self, checkpoint: Path, step: int, with_data_position: bool, with_prompts: bool) -> None:
        """verl's own loading trusts its tracker, and the stored place in the data."""
        trainer = self._trainer
        trainer.global_steps = step
        groups = {"actor": trainer.actor_rollout_wg} | ({"critic": trainer.critic_wg} if trainer.use_critic else {})
        for role, group in groups.items():
            deletes = trainer.config.trainer.del_local_ckpt_after_load
            group.load_checkpoint(local_path=str(checkpoint / role), del_local_after_load=deletes)
        if with_data_position and (position := checkpoint / "data.pt").exists():
            restore_position(trainer.train_dataloader, torch.load(position, weights_only=False))
        if with_prompts and (prompts := checkpoint / "transfer_queue").exists():
            _load_prompts(prompts)


def _load_prompts(folder: Path) -> None:
    tq.load_checkpoint(str(folder))
    if unfinished := list(queued("val")):  # of a validation that a stop cut short
        tq.kv_clear(keys=unfinished, partition_id="val")
    # verl sends only pending prompts again. A finished one's scores may be of a failing teacher, or of another k.
    if prompts := {uid: tag | {"status": "pending"} for uid, tag in queued_prompts().items()}:
        tq.kv_batch_put(keys=list(prompts), partition_id="train", tags=list(prompts.values()))
