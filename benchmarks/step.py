"""Times whole training steps of `main_ppo`, with the preset and without it, on the same models and batches.

    scripts/isolated python benchmarks/step.py [--rounds N] [--steps N] [OVERRIDE ...]

Stock verl has no colocated teacher and no top-k loss but `forward_kl_topk`, so it runs that, with a teacher pool.

The sides take turns, with k=64 and a learning rate of 0. The times are medians of verl's own timers, without each run's
first step. The manual's figures are of `--steps 4`, with 8 prompts and answers of 64 tokens.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from verl_opd.paths import PACKAGE

_LOSS = "distillation.distillation_loss"
_SHARED = [
    "actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "distillation.teacher_models.teacher_model.model_path=HuggingFaceTB/SmolLM2-360M-Instruct",
    f"data.train_files={PACKAGE}/demo/capitals_train.jsonl",
    f"data.val_files={PACKAGE}/demo/capitals_val.jsonl",
    "reward.custom_reward_function.path=pkg://verl_opd.rewards.math",
    "data.train_batch_size=8",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "data.max_prompt_length=64",
    "data.max_response_length=64",
    # Both sides sample the same tokens: the same prompts, seeds and weights, and answers of the full length.
    "data.shuffle=false",
    "actor_rollout_ref.actor.optim.lr=0",
    "actor_rollout_ref.rollout.ignore_eos=true",
    f"{_LOSS}.topk=64",
    "trainer.val_before_train=false",
    "trainer.save_freq=-1",
    "trainer.logger=[file]",
]
_SIDES = {
    "stock verl": [
        "algorithm.adv_estimator=grpo",
        "distillation.enabled=true",
        "distillation.nnodes=1",
        f"{_LOSS}.loss_mode=forward_kl_topk",
        f"{_LOSS}.use_task_rewards=false",
    ],
    "verl-opd": ["algorithm=opd", "distillation.distillation_loss.tail=bucket"],
}
_COLUMNS = {
    "old-log-prob pass": ["old_log_prob"],
    "update": ["update_actor"],
    "student's passes": ["old_log_prob", "update_actor"],
    "rollouts and teacher": ["gen", "teacher"],
    "whole step": ["step"],
}


def _timed_steps(overrides: list[str], steps: int) -> list[dict[str, float]]:
    """The metrics of each step but the first, which allocates the optimizer's state."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        own = [
            f"trainer.total_training_steps={steps + 1}",
            f"trainer.default_local_dir={folder}",
            f"hydra.run.dir={folder}",
        ]
        finished = subprocess.run(
            [sys.executable, "-m", "verl.trainer.main_ppo", *own, *overrides],
            env=os.environ | {"VERL_FILE_LOGGER_PATH": str(metrics)},
            capture_output=True,
            text=True,
        )
        if finished.returncode:
            sys.exit(finished.stderr[-4000:])
        return [json.loads(line)["data"] for line in metrics.read_text().splitlines()][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side, which take turns")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--gpu", action="store_true", help="leave out hardware=cpu; give the GPU settings as overrides")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="applied to both sides")
    arguments = parser.parse_args()

    shared = [*([] if arguments.gpu else ["hardware=cpu"]), *_SHARED]
    steps: dict[str, list[dict[str, float]]] = {side: [] for side in _SIDES}
    for _ in range(arguments.rounds):
        for side, own in _SIDES.items():
            steps[side] += _timed_steps([*shared, *own, *arguments.overrides], arguments.steps)

    print(f"| median seconds (range) | {' | '.join(_SIDES)} | speed-up |\n|---|---|---|---|")
    for column, timers in _COLUMNS.items():
        times = [
            [sum(step.get(f"timing_s/{timer}", 0) for timer in timers) for step in side] for side in steps.values()
        ]
        stock, ours = map(statistics.median, times)
        cells = [f"{statistics.median(side):.2f} ({min(side):.2f} to {max(side):.2f})" for side in times]
        print(f"| {column} | {' | '.join(cells)} | {f'{stock / ours:.2f}×' if ours else ''} |")
    for side, logged in steps.items():
        print(f"{side}: {[step['perf/total_num_tokens'] for step in logged]} tokens a step")


if __name__ == "__main__":
    main()
