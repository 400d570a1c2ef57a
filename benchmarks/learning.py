"""How well the demo's student learns for its CPU seconds: with given answers, on-policy, with both, and under TRL.

    scripts/isolated python benchmarks/learning.py FOLDER [--seeds 0 1] [--arms NAME ...]

It needs TRL, matplotlib and the models of `make demo-models`. A run that FOLDER already holds is not repeated.
"""

import argparse
import math
import random
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import learning_task as task
import pyarrow as pa
import pyarrow.parquet as pq
from learning_results import Curve, draw, table
from learning_runs import HERE, Runs

_GIVEN = "distillation.off_policy"


@dataclass(frozen=True)
class Arm:
    share: float = 0.0
    given_part: float = 1.0  # of the steps
    overrides: tuple[str, ...] = ()
    trl_beta: float | None = None


ARMS = {
    "given": Arm(share=1),
    "on-policy": Arm(),
    "mixture": Arm(share=0.5),
    "two stages": Arm(share=1, given_part=1 / 4),
    "TRL": Arm(trl_beta=0.0),
    "on-policy, forward KL": Arm(overrides=("distillation.distillation_loss.loss_mode=forward_kl",)),
    "NLL alone": Arm(
        share=1,
        overrides=(
            f"{_GIVEN}.nll_coef=1",
            "distillation.distillation_loss.loss_mode=null",
            "distillation.distillation_loss.use_policy_gradient=true",
        ),
    ),
}


class Benchmark:
    def __init__(self, folder: Path, steps: int, every: int) -> None:
        self._folder, self._steps, self._every = folder, steps, every
        self._answered = folder / "answered.parquet"
        self._runs = Runs(folder)

    def _overrides(self, data: Path) -> list[str]:
        return [
            *("recipe=demo", f"data.train_files={data}", "data.val_files=null", "data.shuffle=false"),
            *(f"data.train_batch_size={task.BATCH}", f"data.max_response_length={task.ANSWER_TOKENS}"),
            f"actor_rollout_ref.actor.optim.lr={task.LEARNING_RATE}",
        ]

    def _generate(self) -> float:
        prompts = self._folder / "prompts.parquet"
        pq.write_table(pa.Table.from_pylist(task.training_rows()), prompts)
        for earlier in self._folder.glob("answered.*"):
            earlier.unlink()
        greedy = ("actor_rollout_ref.rollout.temperature=0", "actor_rollout_ref.rollout.max_num_seqs=128")
        command = (HERE / "learning_generate.py", self._answered, *self._overrides(prompts), *greedy)
        return self._runs.clocked("generate", *command)[0]

    def _data(self, seed: int) -> Path:
        """Shuffled here, so that every trainer meets the same prompts at the same step."""
        rows, rng, path = pq.read_table(self._answered).to_pylist(), random.Random(seed), self._folder / "data.parquet"
        epochs = range(math.ceil(self._steps * task.BATCH / len(rows)))
        pq.write_table(pa.Table.from_pylist([row for _ in epochs for row in rng.sample(rows, len(rows))]), path)
        return path

    def _train(self, name: str, arm: Arm, seed: int) -> dict[str, Any]:
        answer_seconds = self._runs.remembered("generate", self._generate)
        folder, data = self._folder / name, self._data(seed)
        shutil.rmtree(folder, ignore_errors=True)
        if arm.trl_beta is None:
            seconds = self._runs.clocked(name, "-m", "verl.trainer.main_ppo", *self._launch(arm, seed, data, folder))
        else:
            sizes = {"steps": self._steps, "every": self._every, "batch": task.BATCH, "tokens": task.ANSWER_TOKENS}
            choices = {"rate": task.LEARNING_RATE, "beta": arm.trl_beta, "seed": seed}
            models = {"student": task.STUDENT, "teacher": task.TEACHER}
            seconds = self._runs.clocked_trl(name, data=data, folder=folder, **models, **sizes, **choices)
        scores = [self._runs.remembered("student", lambda: task.held_out_score(task.STUDENT))]
        for step in seconds:
            scores.append(task.held_out_score(folder / f"global_step_{step}" / "actor" / "huggingface"))
            shutil.rmtree(folder / f"global_step_{step}")
        return asdict(Curve([0, *seconds], scores, [0.0, *seconds.values()], answer_seconds if arm.share else 0.0))

    def _launch(self, arm: Arm, seed: int, data: Path, folder: Path) -> list[str]:
        stage = [f"{_GIVEN}.steps={round(arm.given_part * self._steps)}"] if arm.given_part < 1 else []
        return [
            *self._overrides(data),
            *(f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}", f"{_GIVEN}.share={arm.share}", *stage),
            *(
                f"trainer.total_training_steps={self._steps}",
                f"trainer.save_freq={self._every}",
                "trainer.test_freq=-1",
            ),
            *(f"trainer.default_local_dir='{folder}'", f"hydra.run.dir='{folder}'"),
            *("actor_rollout_ref.model.external_lib=learning_marks", *arm.overrides),
        ]

    def curve(self, arm: str, seed: int) -> Curve:
        name = f"{arm}, seed {seed}"
        return Curve(**self._runs.remembered(name, lambda: self._train(name, ARMS[arm], seed)))

    def teachers_score(self) -> float:
        return self._runs.remembered("teacher", lambda: task.held_out_score(task.TEACHER))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for the logs, the results and learning.png")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS), metavar="NAME")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--every", type=int, default=2, help="steps between two held-out scores")
    arguments = parser.parse_args()

    folder = arguments.folder.resolve() / f"{arguments.steps}_steps_every_{arguments.every}"
    benchmark = Benchmark(folder, arguments.steps, arguments.every)
    curves: dict[str, list[Curve]] = {arm: [] for arm in arguments.arms}
    for seed in arguments.seeds:  # the arms take turns, since a machine's speed drifts
        for arm in curves:
            curves[arm].append(benchmark.curve(arm, seed))
    draw(curves, benchmark.teachers_score(), folder / "learning.png")
    print(
        table(curves), f"The teacher scores {benchmark.teachers_score():.2f}. See {folder / 'learning.png'}", sep="\n\n"
    )


if __name__ == "__main__":
    main()
