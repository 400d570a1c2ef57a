"""Held-out score for the tokens sampled and the CPU seconds spent, on answers of about 120 tokens, beside a tuned TRL.

    OMP_NUM_THREADS=1 scripts/isolated python benchmarks/chains.py FOLDER [--arms NAME ...] [--only-tune]

It needs TRL. Each arm takes its best trial on seed 0, and is reported on three others. FOLDER keeps finished runs.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev

import chains_task as task
from learning_runs import Runs

from verl_opd.runs.folder import RunFolder
from verl_opd.selftest.tiny_models import save_prompts

_ACTOR, _PEER = "actor_rollout_ref.actor", "TRL"
_RATES, _SEEDS, _EVERY, _T_OF_THREE = (1.5e-3, 3e-3, 6e-3), (1, 2, 3), 3, 4.303
_MIXED, _EPOCHS = "distillation.distillation_loss.loss_mode=mixed_kl", f"{_ACTOR}.ppo_epochs=4"

Curve = dict[str, list[float]]  # the steps with a score, and the tokens and seconds up to each


@dataclass(frozen=True)
class Arm:
    overrides: tuple[str, ...] = ()
    rates: tuple[float, ...] = _RATES
    betas: tuple[float | None, ...] = (None,)  # TRL's
    steps: int = 18


ARMS = {
    _PEER: Arm(rates=(*_RATES, 1.2e-2), betas=(0.25, 0.5, 1.0), steps=30),
    "4 epochs": Arm((_MIXED, _EPOCHS)),
    "4 mini-batches": Arm((_MIXED, f"{_ACTOR}.ppo_mini_batch_size={task.BATCH // 4}")),
    "4 epochs and a horizon": Arm(
        (_MIXED, _EPOCHS, "distillation.horizon.start=32", "distillation.horizon.steps=15"), rates=(3e-3,)
    ),
    "default": Arm(rates=(3e-3,)),
}


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self._runs = Runs(folder)
        self._models = {name: folder / name for name in ("student", "teacher")}
        self.scores = {
            name: self._runs.remembered(name, lambda name=name: self._pretrain(name)) for name in self._models
        }

    def _pretrain(self, name: str) -> float:
        task.pretrain(name, self._models[name])
        return task.held_out_score(self._models[name])

    def best_trial(self, arm: str) -> tuple[float, float | None]:
        trials = [(rate, beta) for rate in ARMS[arm].rates for beta in ARMS[arm].betas]
        if len(trials) == 1:
            return trials[0]
        scores = {trial: self.curve(arm, *trial, seed=0)["scores"][-1] for trial in trials}
        print(f"{arm}, last scores by rate and beta: {scores}", flush=True)
        return max(scores, key=scores.__getitem__)

    def curve(self, arm: str, rate: float, beta: float | None, seed: int) -> Curve:
        name = f"{arm} {rate} {beta} {seed}"
        return self._runs.remembered(name, lambda: self._train(name, ARMS[arm], rate, beta, seed))

    def _train(self, name: str, arm: Arm, rate: float, beta: float | None, seed: int) -> Curve:
        folder, every = self._runs.folder / name, _EVERY if seed else arm.steps
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        data = save_prompts(folder / "prompts.parquet", task.training_prompts(seed, arm.steps * task.BATCH))
        if beta is None:
            seconds = self._runs.clocked(name, *self._launch(arm, rate, seed, every, folder, data))
            tokens = [step.metrics["training/tokens"] for step in RunFolder(folder).steps()]
        else:
            sizes = {"steps": arm.steps, "every": every, "batch": task.BATCH, "tokens": task.ANSWER_TOKENS}
            choices = {"rate": rate, "beta": beta, "seed": seed}
            seconds = self._runs.clocked_trl(name, data=data, folder=folder, **self._models, **sizes, **choices)
            tokens = list(accumulate(json.loads((folder / "tokens.json").read_text())))
        return {
            "steps": list(seconds),
            "scores": [task.held_out_score(folder / f"global_step_{step}/actor/huggingface") for step in seconds],
            "tokens": [tokens[step - 1] for step in seconds],
            "seconds": list(seconds.values()),
        }

    def _launch(self, arm: Arm, rate: float, seed: int, every: int, folder: Path, data: str) -> list[str]:
        settings = {
            "actor_rollout_ref.model.path": f"'{self._models['student']}'",
            "distillation.teacher_models.teacher_model.model_path": f"'{self._models['teacher']}'",
            "data.train_files": f"'{data}'",
            "data.shuffle": "false",
            "data.train_batch_size": task.BATCH,
            "data.max_prompt_length": 8,
            "data.max_response_length": task.ANSWER_TOKENS,
            f"{_ACTOR}.optim.lr": rate,
            "actor_rollout_ref.rollout.seed": seed,
            "actor_rollout_ref.model.external_lib": "learning_marks",
            "trainer.total_training_steps": arm.steps,
            "trainer.save_freq": every,
            **dict.fromkeys(("trainer.default_local_dir", "hydra.run.dir"), f"'{folder}'"),
        }
        overrides = (f"{key}={value}" for key, value in settings.items())
        return ["-m", "verl.trainer.main_ppo", "algorithm=opd", "hardware=cpu", *overrides, *arm.overrides]


def _with_interval(scores: list[float]) -> str:
    return f"{fmean(scores):.2f} ± {_T_OF_THREE * stdev(scores) / len(scores) ** 0.5:.2f}"


def print_table(curves: dict[str, list[Curve]]) -> None:
    """A target is reached at the first step whose mean score over the seeds is as high."""
    means = {
        arm: {key: [*map(fmean, zip(*(run[key] for run in runs), strict=True))] for key in runs[0]}
        for arm, runs in curves.items()
    }
    target = means[_PEER]["scores"][-1] if _PEER in means else 1
    print(f"| Arm | Step | Tokens | CPU seconds | Score | Reaches {target:.2f} at |\n{'|---' * 6}|")
    for arm, mean in means.items():
        spent = zip(mean["tokens"], mean["seconds"], mean["scores"], strict=True)
        reached = next(
            (f"{tokens:,.0f} tokens, {seconds:.1f} s" for tokens, seconds, score in spent if score >= target), "never"
        )
        for place, step in enumerate(mean["steps"]):
            cost = f"{mean['tokens'][place]:,.0f} | {mean['seconds'][place]:.1f}"
            score = _with_interval([run["scores"][place] for run in curves[arm]])
            print(f"| {arm} | {step:.0f} | {cost} | {score} | {'' if place else reached} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS), metavar="NAME")
    parser.add_argument("--only-tune", action="store_true", help="trials are not timed, so they may share the machine")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.folder.resolve())
    trials = {arm: benchmark.best_trial(arm) for arm in arguments.arms}
    if arguments.only_tune:
        return
    curves: dict[str, list[Curve]] = {arm: [] for arm in trials}
    for seed in _SEEDS:  # the arms take turns, since a machine's speed drifts
        for arm, trial in trials.items():
            curves[arm].append(benchmark.curve(arm, *trial, seed))
    print(f"Before training: {benchmark.scores}\nChosen rates and betas: {trials}\n")
    print_table(curves)


if __name__ == "__main__":
    main()
