"""What a quiet run says that it has saved."""

import pytest

from verl_opd.integration.launch.console import summary
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("huggingface/model.safetensors", "The student is saved in {}/actor/huggingface"),
        ("model/huggingface/model-00001-of-00002.safetensors", "The student is saved in {}/actor/model/huggingface"),
        (
            "model/huggingface/adapter/adapter_model.safetensors",
            "The student's adapter is saved in {}/actor/model/huggingface/adapter",
        ),
        ("huggingface/config.json", "verl's checkpoint is in {}. For a student that transformers loads, add hf_model"),
    ],
)
def test_the_summary_names_what_is_there(tmp_path, file, said):
    path = tmp_path / "global_step_3" / "actor" / file
    path.parent.mkdir(parents=True)
    path.touch()
    CheckpointLedger(tmp_path).add(3)
    (line,) = summary(RunFolder(tmp_path)).strip().splitlines()
    assert line.startswith(said.format(tmp_path / "global_step_3"))
