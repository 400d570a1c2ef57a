"""TRL's side of `learning.py`: its DistillationTrainer, with the optimizer's settings that verl has."""

import argparse
from pathlib import Path
from typing import Any

import datasets
import learning_task as task
from learning_clock import mark, paused
from transformers import AutoTokenizer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer


class Checkpoints(TrainerCallback):
    def __init__(self, folder: Path, every: int) -> None:
        self._folder, self._every = folder, every

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        mark("start")

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **options: Any) -> None:
        if state.global_step % self._every == 0 or state.global_step == state.max_steps:
            with paused(state.global_step):
                model.save_pretrained(self._folder / f"global_step_{state.global_step}" / "actor" / "huggingface")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"data": str, "folder": Path, "seed": int, "steps": int, "every": int, "beta": float}.items():
        parser.add_argument(name, type=kind)
    arguments = parser.parse_args()
    config = DistillationConfig(
        output_dir=str(arguments.folder),
        beta=arguments.beta,
        seed=arguments.seed,
        max_steps=arguments.steps,
        per_device_train_batch_size=task.BATCH,
        learning_rate=task.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_completion_length=task.ANSWER_TOKENS,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        teacher_model_init_kwargs={"dtype": "float32"},
        # Its defaults are for GPUs, and would slow it down here.
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
    )
    DistillationTrainer(
        model=task.STUDENT,
        teacher_model=task.TEACHER,
        args=config,
        train_dataset=datasets.Dataset.from_parquet(arguments.data).select_columns("prompt"),
        processing_class=AutoTokenizer.from_pretrained(task.TEACHER),
        callbacks=[Checkpoints(arguments.folder, arguments.every)],
    ).train()


if __name__ == "__main__":
    main()
