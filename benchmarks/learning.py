"""Held-out score for the tokens sampled and the CPU seconds spent, beside a tuned TRL.

    OMP_NUM_THREADS=1 scripts/isolated python benchmarks/learning.py TASK FOLDER [--arms NAME ...] [--seeds 1 2 3]

It needs TRL, SciPy and matplotlib. Each arm takes its best trial on seed 0, and is reported on other seeds.
FOLDER keeps finished runs, so the benchmark can be run in parts.

TASK is chains (about an hour) or counting (about two, after downloading the two SmolLM2 Instruct models).

For a seed, every arm meets the same prompts at the same step, in fp32 at temperature 1. One function scores all saved
students in plain transformers: on chains, the share of 256 held-out prompts that a sample solves; on counting, the
exact chance of the right answer on 16. An arm reaches a score at the first scored step whose mean is as high. Seconds
are the user and system time of all processes, Ray's included, from the first step on and without the saves.

In the manual's figures, two runs at a time shared two cores of an AMD EPYC, and seeds differ by up to 25% in seconds.
On chains, TRL and our default took the rate 6e-3, and the other arms 3e-3; their splits come from 8 trials in a plain
loop. On counting, `reverse_kl` with 4 epochs took 1e-5, and the others 3e-5.
"""

import argparse
import json
import shutil
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from learning_arms import ACTOR, PEER, TASKS, Trial
from learning_results import Curve, draw, table
from learning_runs import Runs

from verl_opd.runs.folder import RunFolder

_TUNING_SEED = 0


class Benchmark:
    def __init__(self, task: str, folder: Path) -> None:
        self._task, self._arms, self._every = TASKS[task]
        self._runs = Runs(folder)
        self._models = {name: self._task.model(name, folder) for name in ("student", "teacher")}

    def untrained(self, model: str) -> dict[str, float]:
        return self._runs.remembered(model, lambda: self._task.held_out_scores(self._models[model]))

    def best_trial(self, arm: str) -> Trial:
        trials = self._arms[arm].trials
        if len(trials) == 1:
            return trials[0]
        scores = {trial: self.curve(arm, trial, _TUNING_SEED).scores[-1] for trial in trials}
        print(f"{arm}:", "; ".join(f"{score:.3f} at {trial}" for trial, score in scores.items()), flush=True)
        return max(scores, key=scores.__getitem__)

    def curve(self, arm: str, trial: Trial, seed: int) -> Curve:
        name = f"{arm} {trial} seed {seed}".replace(",", "")
        return Curve(**self._runs.remembered(name, lambda: asdict(self._train(name, arm, trial, seed))))

    def _train(self, name: str, arm: str, trial: Trial, seed: int) -> Curve:
        task, steps, folder = self._task, self._arms[arm].steps, self._runs.folder / name
        every, data = steps if seed == _TUNING_SEED else self._every, folder / "prompts.parquet"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        pq.write_table(pa.table({"prompt": task.training_prompts(seed, steps * task.BATCH)}), data)
        if arm == PEER:
            sizes = {"steps": steps, "every": every, "batch": task.BATCH, "tokens": task.ANSWER_TOKENS}
            settings = self._models | sizes | trial._asdict()
            seconds = self._runs.clocked_trl(name, data=data, folder=folder, seed=seed, **settings)
            tokens = list(accumulate(json.loads((folder / "tokens.json").read_text())))
        else:
            overrides = self._overrides(trial.rate, seed, steps, every, data)
            seconds = self._runs.clocked(name, "-m", "verl.trainer.main_ppo", *overrides, *self._arms[arm].overrides)
            tokens = [step.metrics["training/tokens"] for step in RunFolder(folder).steps()]
        scored = []
        for step in seconds:
            scored.append(task.held_out_scores(folder / f"global_step_{step}/actor/huggingface"))
            shutil.rmtree(folder / f"global_step_{step}")
        scores, greedy = ([each[name] for each in scored if name in each] for name in ("sampled", "greedy"))
        return Curve(list(seconds), scores, [tokens[step - 1] for step in seconds], list(seconds.values()), greedy)

    def _overrides(self, rate: float, seed: int, steps: int, every: int, data: Path) -> list[str]:
        settings = {
            "algorithm": "opd",
            "hardware": "cpu",
            "actor_rollout_ref.model.path": f"'{self._models['student']}'",
            "distillation.teacher_models.teacher_model.model_path": f"'{self._models['teacher']}'",
            "data.train_files": f"'{data}'",
            "data.shuffle": "false",
            "data.train_batch_size": self._task.BATCH,
            "data.max_prompt_length": self._task.PROMPT_TOKENS,
            "data.max_response_length": self._task.ANSWER_TOKENS,
            f"{ACTOR}.optim.lr": rate,
            f"{ACTOR}.checkpoint.save_contents": "[hf_model]",
            "actor_rollout_ref.rollout.seed": seed,
            "actor_rollout_ref.model.external_lib": "learning_marks",
            "trainer.total_training_steps": steps,
            "trainer.save_freq": every,
            "trainer.resume_mode": "disable",
            **dict.fromkeys(("trainer.default_local_dir", "hydra.run.dir"), f"'{data.parent}'"),
        }
        return [f"{key}={value}" for key, value in settings.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for the logs, the results and learning.png")
    parser.add_argument("--arms", nargs="+", metavar="NAME", help="those of learning_arms.py; all by default")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3], help="with none, it only tunes")
    arguments = parser.parse_args()
    known = list(TASKS[arguments.task].arms)
    if unknown := set(arguments.arms or ()) - set(known):
        parser.error(f"{arguments.task} has no arm {min(unknown)!r}. Choose from {known}.")
    if _TUNING_SEED in arguments.seeds:
        parser.error(f"Seed {_TUNING_SEED} is for tuning. Report on others.")

    folder = arguments.folder.resolve() / arguments.task
    benchmark = Benchmark(arguments.task, folder)
    trials = {arm: benchmark.best_trial(arm) for arm in arguments.arms or known}
    curves: dict[str, list[Curve]] = {arm: [] for arm in trials}
    for seed in arguments.seeds:  # the arms take turns, since a machine's speed drifts
        for arm, trial in trials.items():
            curves[arm].append(benchmark.curve(arm, trial, seed))
    if len(arguments.seeds) > 1:
        student, teacher = benchmark.untrained("student"), benchmark.untrained("teacher")
        print(*(f"{name}: student {student[name]:.2f}, teacher {teacher[name]:.2f}" for name in student), sep="\n")
        print(f"\n{table(curves)}")
        draw(curves, student["sampled"], teacher["sampled"], folder / "learning.png")


if __name__ == "__main__":
    main()
