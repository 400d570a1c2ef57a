"""Steps of `main_ppo` on one GPU, with random models in the shapes of Qwen3-1.7B and Qwen3-4B. It downloads nothing.

    scripts/isolated python benchmarks/real_size.py [--steps N] [--models FOLDER] [--given TOKENS] [OVERRIDE ...]

It prints the plan's estimate of the memory, and each step's seconds and peaks.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from verl_opd.runs.folder import RunFolder
from verl_opd.selftest import tiny_models

_FAMILY = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
_SHAPES = {
    "student": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "teacher": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}
_WORDS = [*tiny_models.QWEN_WORDS, *(f"x{number}" for number in range(151_669 - tiny_models.VOCAB_SIZE))]
_BATCH, _GIVEN_BATCH, _PROMPT_WORDS = 128, 8, 59
_SETTINGS = [
    "algorithm=opd",
    "trainer.n_gpus_per_node=1",
    "data.max_prompt_length=64",
    "data.max_response_length=192",
    "actor_rollout_ref.model.external_lib=real_size_peaks",
    "actor_rollout_ref.rollout.name=transformers",
    "actor_rollout_ref.rollout.ignore_eos=true",
    "actor_rollout_ref.rollout.calculate_log_probs=true",
    "trainer.save_freq=-1",
]
_TIMERS = ("gen", "teacher", "update_actor", "update_weights", "step")


def save_models(folder: Path) -> None:
    for seed, (name, shape) in enumerate(_SHAPES.items()):
        torch.manual_seed(seed)
        with torch.device("cuda"):
            config = Qwen3Config(**_FAMILY, **shape, eos_token_id=tiny_models.CHAT_STOP)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
        tiny_models.make_tokenizer(words=_WORDS).save_pretrained(folder / name)
    torch.cuda.empty_cache()


def save_data(path: Path, given_tokens: int | None) -> list[str]:
    """Gives the overrides that read it."""
    draw, count = random.Random(0), _GIVEN_BATCH if given_tokens else _BATCH

    def texts(words: int) -> list[str]:
        return [" ".join(draw.choices(_WORDS[1000:], k=words)) for _ in range(count)]

    answers = {"response": texts(given_tokens - 1)} if given_tokens else {}  # the stop token is the last
    file = tiny_models.save_prompts(path, texts(_PROMPT_WORDS), **answers)
    given = [f"data.max_response_length={given_tokens}", "distillation.off_policy.share=1"]
    return [f"data.train_files={file}", f"data.train_batch_size={count}", *(given if given_tokens else [])]


def train(models: Path, folder: Path, steps: int, overrides: list[str]) -> None:
    places = [
        f"actor_rollout_ref.model.path={models / 'student'}",
        f"distillation.teacher_models.teacher_model.model_path={models / 'teacher'}",
        f"trainer.default_local_dir={folder / 'run'}",
        f"hydra.run.dir={folder / 'hydra'}",
    ]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *_SETTINGS, f"trainer.total_training_steps={steps}"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "PEAKS_FILE": str(folder / "peaks.jsonl")}
    subprocess.run([*command, *places, *overrides], env=os.environ | variables, check=True)


def print_results(folder: Path) -> None:
    for step in RunFolder(folder / "run").steps():
        seconds = ", ".join(f"{timer} {step.metrics.get(f'timing_s/{timer}', 0):.2f}" for timer in _TIMERS)
        print(f"step {step.step}, {step.metrics['perf/total_num_tokens']:,.0f} tokens; seconds: {seconds}")
    for line in (folder / "peaks.jsonl").read_text().splitlines():
        print("{phase}: {tensors:.1f} GiB of tensors, {reserved:.1f} in the allocator".format(**json.loads(line)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3, help="the first makes the optimizer's state")
    parser.add_argument("--models", type=Path, help="keeps the models, 11 GB, for the next run")
    parser.add_argument("--given", type=int, metavar="TOKENS", help="train on 8 given answers of this length instead")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        models = (arguments.models or folder).resolve()
        if not (models / "teacher" / "tokenizer.json").exists():
            save_models(models)
        data = save_data(folder / "prompts.parquet", arguments.given)
        train(models, folder, arguments.steps, [*data, *arguments.overrides])
        print(torch.cuda.get_device_name())
        print_results(folder)


if __name__ == "__main__":
    main()
