"""Cut files are told by their formats, and no pickle is run."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.checkpoints import write_checkpoint
from verl_opd.runs.damage import first_damaged
from verl_opd.runs.resume import Checkpoint, Parts

RELEASED = Path(__file__).parents[1] / "e2e" / "released"


@pytest.mark.parametrize("state", [{}, {"a": [1.5, "x"], "b": b"." * 70_000, "c": bytearray(b"." * 70_000), "d": "."}])
def test_a_pickle_is_whole_only_at_its_full_length(tmp_path, state):
    whole, file = pickle.dumps(state, pickle.HIGHEST_PROTOCOL), tmp_path / "state.pkl"
    for size in {*range(60), *range(0, len(whole), 997), *range(len(whole) - 40, len(whole) + 1)}:
        file.write_bytes(whole[: max(0, size)])
        assert (first_damaged([file]) is None) == (size >= len(whole)), size


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize(
    "name", ["optimizer/dist_ckpt/__0_0.distcp", "optimizer/dist_ckpt/.metadata", "model/huggingface/model.safetensors"]
)
def test_megatrons_files(tmp_path, name, lost):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, 1, "megatron"))
    dcp.save({"moment": torch.ones(99)}, checkpoint_id=checkpoint.actor / "optimizer" / "dist_ckpt")
    assert checkpoint.flaw(Parts()) is None
    file = checkpoint.actor / name
    file.unlink() if lost else file.write_bytes(file.read_bytes()[:-1])
    assert checkpoint.flaw(Parts()) == f"has {'no' if lost else 'a cut or damaged'} actor/{name}"


def test_only_the_shards_of_the_other_release_of_torch_are_unknown(tmp_path):
    unknown = []
    for archive in ("format_1_torch_2.11.tar.gz", "format_1.tar.gz"):
        shutil.unpack_archive(RELEASED / archive, tmp_path / archive)
        unknown.append(Checkpoint(tmp_path / archive / "run" / "global_step_2").class_unknown_to_torch())
    layouts = "torch.distributed._mesh_layout"
    assert unknown in ([f"{layouts}._MeshLayout", None], [None, f"{layouts}._MeshLayout"])
    assert bool(unknown[0]) == (torch.__version__ >= "2.13")


def test_a_class_that_torch_lacks_is_named_and_nothing_in_a_shard_is_called(tmp_path, monkeypatch):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "called",)

    checkpoint, later = Checkpoint(write_checkpoint(tmp_path, 1)), type("Later", (), {"__module__": "torch"})
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Later", later, raising=False)
        torch.save([Touching(), later()], checkpoint.actor / "model_world_size_1_rank_0.pt")
    assert checkpoint.class_unknown_to_torch() == "torch.Later" and not (tmp_path / "called").exists()
