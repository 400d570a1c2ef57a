"""The files of a teacher that is a moving average of the student. Each rank saves its own part."""

from pathlib import Path

import torch
import torch.distributed as dist

from verl_opd.errors import UserError
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.runs.folder import FORMAT_VERSION, check_format_version


def save_average(local: LocalTeacher, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save({"version": FORMAT_VERSION, **local.state_dict()}, _file(local, folder))


def load_average(local: LocalTeacher, folder: str) -> None:
    path = _file(local, folder)
    if not path.exists():
        raise UserError(
            f"{local.teacher.setting('ema')} is set, but the checkpoint has no averaged teacher ({path}). "
            "Resume with the settings that wrote it, or start a new run from its huggingface folder."
        )
    state = torch.load(path, weights_only=True)
    check_format_version(state["version"], path)
    local.load_state_dict(state)


def _file(local: LocalTeacher, folder: str) -> Path:
    return Path(folder) / f"ema_{local.teacher.name}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
