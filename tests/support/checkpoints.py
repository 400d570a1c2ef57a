"""Checkpoints with verl's files and no weights in them, for code that only looks at the files."""

import json
import pickle

import torch
from safetensors.torch import save_file

from verl_opd.runs.checkpoints import CheckpointLedger

SHARDS = ("model", "optim", "extra_state")
# What wrote the run in tests/e2e/released/b0331f3.tar.gz, with trainer.total_training_steps=2.
COMMAND_OF_B0331F3 = [
    "algorithm=opd",
    "hardware=cpu",
    "actor_rollout_ref.model.path=student",
    "distillation.teacher_models.teacher_model.model_path=teacher",
    "distillation.distillation_loss.topk=8",
    "data.train_files=train.parquet",
    "data.val_files=val.parquet",
    "data.train_batch_size=8",
    "data.seed=3",
    "data.max_prompt_length=32",
    "data.max_response_length=10",
    "reward.custom_reward_function.path=reward.py",
    "actor_rollout_ref.rollout.top_k=1",
    "actor_rollout_ref.actor.optim.lr=1e-2",
    "trainer.val_before_train=false",
    "trainer.test_freq=1",
    "trainer.save_freq=1",
    "trainer.keep_best.count=2",
    "trainer.keep_best.metric=val-aux/teacher_kl",
]


def write_checkpoint(folder, step, strategy="fsdp2", ranks=1, listed=True):
    path = folder / f"global_step_{step}"
    write_engine(path / "actor", strategy, ranks)
    torch.save({}, path / "data.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    if listed:
        CheckpointLedger(folder).add(step)
    return path


def write_engine(folder, strategy="fsdp2", ranks=1):
    """The actor's or the critic's."""
    student = folder / ("model/huggingface" if strategy == "megatron" else "huggingface")
    student.mkdir(parents=True)
    save_file({"weight": torch.zeros(8)}, student / "model.safetensors")
    if strategy == "megatron":
        paths = {"optimizer": "optimizer/dist_ckpt", "rng_state": "extra/dist_ckpt"}
        for each in paths.values():
            (folder / each).mkdir(parents=True)
            (folder / each / "metadata.json").write_text("{}")
        contents = {name: {"path": each} for name, each in (paths | {"model": "model/huggingface"}).items()}
        (folder / "ckpt_contents.json").write_text(json.dumps({"world_size": ranks, "contents": contents}))
        return
    for name in (f"{kind}_world_size_{ranks}_rank_{rank}.pt" for kind in SHARDS for rank in range(ranks)):
        torch.save({}, folder / name)
    version = {"fsdp": 1, "fsdp2": 2}[strategy]
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": version, "world_size": ranks}))


def write_queue(checkpoint):
    queue = checkpoint / "transfer_queue"
    (queue / "simple_storage").mkdir(parents=True)
    (queue / "metadata.json").write_text('{"storage_saved": true}')
    (queue / "simple_storage" / "storage_unit_info.json").write_text('[{"position": 0, "storage_unit_id": "a"}]')
    for name in ("controller_state.pkl", "simple_storage/su_0_a.pkl"):
        (queue / name).write_bytes(pickle.dumps({"rows": b"." * 200_000}, pickle.HIGHEST_PROTOCOL))


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
