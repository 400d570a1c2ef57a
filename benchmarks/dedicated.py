"""What a dedicated teacher sends, and what that costs the trainer's process.

    scripts/isolated python -m benchmarks.dedicated

Each size is two steps of the real main_ppo in bf16, with the student on one node of a Ray cluster and the teacher on
another. The bytes are all that crosses the loopback interface while the second step's batch is scored.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.dedicated_probe import FILE
from tests.support.runs import ACTOR, LOSS, TEACHER, Run
from tests.support.tiny_models import make_prompts, save_model, save_prompts

ANSWER_TOKENS = 1000


def measure(folder: Path, rows: int, width: int) -> dict[str, float]:
    student = save_model(folder / "student", 1, max_position_embeddings=2048)
    teacher = save_model(folder / "teacher", 2, max_position_embeddings=2048, hidden_size=width, num_hidden_layers=1)
    answers = [" ".join(["w1", "w2", "w3"] * (ANSWER_TOKENS // 3))] * rows  # and a stop token
    data = save_prompts(folder / "data.parquet", make_prompts(rows), response=answers)
    overrides = [
        *("algorithm=opd", f"actor_rollout_ref.model.path={student}", f"{TEACHER}.model_path={teacher}"),
        *(f"{TEACHER}.placement=dedicated", f"{LOSS}.support=full", "trainer.nnodes=1"),
        *(f"data.train_files={data}", f"data.train_batch_size={rows}", "distillation.off_policy.share=1"),
        *("data.max_prompt_length=16", f"data.max_response_length={ANSWER_TOKENS}", "trainer.total_training_steps=2"),
        *(f"{ACTOR}.ppo_max_token_len_per_gpu=2048", f"{TEACHER}.max_token_len_per_gpu=2048", "trainer.save_freq=-1"),
        "actor_rollout_ref.model.external_lib=benchmarks.dedicated_probe",
    ]
    run = Run(folder, overrides, simulate=["--nodes", "2", "--bf16"]).wait(timeout=3600)
    first, second = run.curve("training/tokens")
    return json.loads((folder / FILE).read_text()) | {"tokens": second - first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--width", type=int, default=2048, help="the teacher's hidden size")
    arguments = parser.parse_args()
    print("| Tokens | Hidden states, MiB | Sent, MiB | Ratio | The trainer's peak, MiB | Its rise, MiB |")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            found = measure(Path(folder), rows, arguments.width)
        states, sent = found["tokens"] * arguments.width * 2 / 2**20, found["sent"] / 2**20
        memory = f"{found['peak']:,.0f} | {found['peak'] - found['before']:.1f}"
        print(f"| {found['tokens']:,.0f} | {states:,.1f} | {sent:,.1f} | {sent / states:.3f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
