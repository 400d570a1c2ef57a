"""A run folder with real tiny students in it, as training leaves it, made without training."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import TEACHER
from tests.support.tiny_models import load_model
from verl_opd.config.comparable_scores import conditions_of
from verl_opd.config.fingerprints import STUDENT, fingerprints_of
from verl_opd.config.stored import store_asked
from verl_opd.config.teachers import configured_teachers
from verl_opd.export.command import Request, export
from verl_opd.export.overrides import Defaults
from verl_opd.integration.launch.verls_defaults import verls_defaults
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.resume import Origin
from verl_opd.secrecy import hide_secrets

_preset = functools.cache(config_with)
DEFAULTS = Defaults(lambda groups: _preset(*groups), verls_defaults)


def stored(asked):
    """The text of `config.yaml`, and the resolved config."""
    with tempfile.TemporaryDirectory() as folder:
        store_asked(asked, Path(folder))
        resolved = hide_secrets(OmegaConf.to_container(asked, resolve=True))
        resolved["verl_opd"]["facts"] = {"teachers": {name: {} for name in configured_teachers(asked.distillation)}}
        return Path(folder, "config.yaml").read_text(), resolved


@functools.cache
def stored_with(*overrides):
    return stored(config_with(*overrides))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


class SavedRun:
    def __init__(self, root, student, *overrides, asked=None):
        self.folder, self.student, self.out = root / "run", student, root / "published" / "model"
        self.folder.mkdir()
        files = (
            f"{STUDENT}={student}",
            f"{TEACHER}.model_path=org/teacher",
            "data.train_files=/data/set/train.parquet",
        )
        self._overrides = ("algorithm=opd", *files, "data.val_files=/data/set/val.parquet", *overrides)
        self.launch(0, asked=asked)

    def launch(self, step, *overrides, asked=None):
        text, config = stored(asked) if asked else stored_with(*self._overrides, *overrides)
        (self.folder / "config.yaml").write_text(text)
        learnt = {"fingerprints": fingerprints_of({STUDENT: str(self.student)}), "tail": "bucket"}
        self.config = config | {"verl_opd": config["verl_opd"] | learnt}
        RunFolder(self.folder).add_launch(step, {"verl": "0.9.1"}, self.config)

    def save(self, step, metrics=None, moved_by=0.05, place="huggingface", weights=True):
        """Gives the student's folder."""
        ledger = CheckpointLedger(self.folder)
        folder = ledger.path(step) / "actor" / place
        shutil.copytree(self.student, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        if weights:
            model = load_model(self.student)
            torch.manual_seed(step)
            for weight in model.parameters():
                weight.data += moved_by * torch.randn_like(weight)
            model.save_pretrained(folder)
        manifest = {"FSDP_version": 2, "world_size": 1}
        (ledger.path(step) / "actor" / "fsdp_config.json").write_text(json.dumps(manifest))
        Origin(self.config, 8).save(ledger.path(step))
        ledger.add(step)
        if metrics:
            ledger.note_validation(step, metrics, conditions_of(self.config))
        return folder

    def export(self, **options):
        """Gives what is printed."""
        shutil.rmtree(self.out, ignore_errors=True)
        return "\n".join(export(Request(self.folder, self.out, **options), DEFAULTS))

    @property
    def card(self):
        return (self.out / "README.md").read_text()
