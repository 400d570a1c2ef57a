"""TRL's side of the learning benchmarks: its DistillationTrainer, with the optimizer's settings that verl has."""

import argparse
import json
from pathlib import Path
from typing import Any

import datasets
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
    kinds = {str: "data student teacher", Path: "folder", int: "seed steps every batch tokens", float: "rate beta"}
    for kind, names in kinds.items():
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind, required=True)
    arguments = parser.parse_args()
    config = DistillationConfig(
        output_dir=str(arguments.folder),
        beta=arguments.beta,
        seed=arguments.seed,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        learning_rate=arguments.rate,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_completion_length=arguments.tokens,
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
    trainer = DistillationTrainer(
        model=arguments.student,
        teacher_model=arguments.teacher,
        args=config,
        train_dataset=datasets.Dataset.from_parquet(arguments.data).select_columns("prompt"),
        processing_class=AutoTokenizer.from_pretrained(arguments.teacher),
        callbacks=[Checkpoints(arguments.folder, arguments.every)],
    )
    trainer.train()
    lengths = (logged.get("completions/mean_length") for logged in trainer.state.log_history if "loss" in logged)
    (arguments.folder / "tokens.json").write_text(json.dumps([arguments.batch * length for length in lengths]))


if __name__ == "__main__":
    main()
