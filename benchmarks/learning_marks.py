"""Sets the marks of `learning_clock` in verl's trainer, which loads this through `model.external_lib`."""

import sys

import ray
from learning_clock import mark, paused

# The workers load it too, and have no trainer.
if trainers := sys.modules.get("verl_opd.integration.driver.trainer"):
    _trainer = trainers.DistillationTrainerMixin
    _begin, _save = _trainer.on_train_begin, _trainer._save_checkpoint

    def _on_train_begin(self: object) -> None:
        # These actors start in the background.
        workers = [*self.agent_loop_manager.agent_loop_workers, *self.reward_loop_manager.reward_loop_workers]
        ray.get([worker.__ray_ready__.remote() for worker in workers])
        mark("start")
        _begin(self)

    def _save_checkpoint(self: object) -> None:
        with paused(self.global_steps):
            _save(self)

    _trainer.on_train_begin, _trainer._save_checkpoint = _on_train_begin, _save_checkpoint
