"""Times `verl-opd check` on large models, with and without the checks of their files and code, and a refused launch.

    scripts/isolated python benchmarks/guards.py [--rounds N]

The weights are sparse files: real headers, and no disk behind them. Each run is a new process, and reads the model
twice, as student and as teacher.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from peak_memory import peak_mib

_QWEN = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
_DENSE = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "num_key_value_heads": 8}
_MODELS = {
    "Qwen3-32B": ("qwen3", _DENSE | {"num_hidden_layers": 64}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48}),
}
_SHARDS = 16


def _write_model(folder: Path, model_type: str, sizes: dict[str, int]) -> None:
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, PreTrainedTokenizerFast
    from transformers.core_model_loading import revert_weight_conversion

    from verl_opd.models.skeleton import build_skeleton

    skeleton = build_skeleton(AutoConfig.for_model(model_type, **_QWEN | sizes), trust_remote_code=False)
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"a": 0, "end": 1}, unk_token="a"))
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", chat_template="{{ messages[0].content }}"
    ).save_pretrained(folder)
    tensors, index = list(revert_weight_conversion(skeleton, skeleton.state_dict()).items()), {}
    for shard in range(_SHARDS):
        name, header, end = f"model-{shard}.safetensors", {}, 0
        for key, tensor in tensors[shard::_SHARDS]:
            start, end = end, end + 2 * math.prod(tensor.shape)
            header[key], index[key] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}, name
        with open(folder / name, "wb") as file:
            text = json.dumps(header).encode()
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _overrides(folder: str) -> list[str]:
    from verl_opd.paths import PACKAGE

    return [
        "algorithm=opd",
        f"actor_rollout_ref.model.path={folder}",
        f"distillation.teacher_models.teacher_model.model_path={folder}",
        f"data.train_files={PACKAGE}/demo/capitals_train.jsonl",
    ]


def _check_once(folder: str, with_checks: bool) -> None:
    start = time.perf_counter()
    from verl_opd.config import guards
    from verl_opd.integration.launch.start import check

    if not with_checks:
        others = tuple(rule for rule in guards.TRAINING.learn if not rule.__module__.endswith("model_rules"))
        guards.TRAINING = replace(guards.TRAINING, learn=others, decide=())
    check([*_overrides(folder), "data.train_batch_size=8"])
    print(json.dumps([time.perf_counter() - start, peak_mib()]))


def _refuse_once(folder: str) -> float:
    """Seconds from typing the command to its refusal, imports included."""
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *_overrides(folder), f"hydra.run.dir={folder}/hydra"]
    start = time.perf_counter()
    launch = subprocess.run(
        [*command, "hardware=cpu", "data.train_batch_size=100000"], capture_output=True, text=True, cwd=folder
    )
    if "refuses this run" not in launch.stderr:
        raise SystemExit(f"The launch was not refused:\n{launch.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        return _check_once(arguments.once[0], arguments.once[1] == "with")
    for name, (model_type, sizes) in _MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            _write_model(Path(folder), model_type, sizes)
            for side in ("without", "with"):
                command = [sys.executable, __file__, "--once", folder, side]
                runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(arguments.rounds)]
                seconds, peak = map(statistics.median, zip(*runs, strict=True))
                print(f"{name}, {side} the checks: {seconds:.1f} s, {peak:.0f} MiB at the peak")
            seconds = statistics.median(_refuse_once(folder) for _ in range(arguments.rounds))
            print(f"{name}, a refused launch: {seconds:.1f} s")


if __name__ == "__main__":
    main()
