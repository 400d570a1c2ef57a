"""Sets the marks of `learning_clock` in verl's trainer, which loads this through `model.external_lib`."""

import sys

import ray
from learning_clock import mark, paused

# The workers load it too, and have no trainer.
if runs := sys.modules.get("verl_opd.training.run"):
    from verl_opd.integration.driver.host import VerlLoop

    _listen, _save = VerlLoop.listen_for_signals, runs.TrainingRun.save

    def _listen_and_mark(loop: VerlLoop) -> None:
        """Training begins. These actors start in the background."""
        trainer = loop._trainer
        workers = [*trainer.agent_loop_manager.agent_loop_workers, *trainer.reward_loop_manager.reward_loop_workers]
        ray.get([worker.__ray_ready__.remote() for worker in workers])
        mark("start")
        _listen(loop)

    def _save_in_a_pause(run: object) -> None:
        with paused(run._host.loop.step):
            _save(run)

    VerlLoop.listen_for_signals, runs.TrainingRun.save = _listen_and_mark, _save_in_a_pause
