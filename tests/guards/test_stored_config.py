"""An override on a run folder's config does what it does on the command that made the folder."""

import os
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.guards.test_schema import typed_on
from tests.support.runs import ACTOR, ROLLOUT, TEACHER
from verl_opd.config.changes import settings_of
from verl_opd.config.guards import apply_guards
from verl_opd.config.paths import anchor_paths_and_keep_links
from verl_opd.config.stored import store_asked
from verl_opd.config.teachers import teachers_of
from verl_opd.errors import UserError

MODEL = "actor_rollout_ref.model"
OVERRIDES = [
    "data.max_response_length=64",
    "data.train_batch_size=4",
    "data.val_files={answered}",
    "trainer.experiment_name=other",
    "trainer.v1.trainer_mode=colocate_async",
    f"{ROLLOUT}.n=2",
    f"{ROLLOUT}.top_p=0.9",
    f"{MODEL}.path={{base_student}}",
    f"{TEACHER}.placement=pool",
]


def loaded(file, *overrides):
    config = OmegaConf.load(file)
    OmegaConf.set_struct(config, True)
    return typed_on(config, *overrides)


def as_run(config):
    settings = dict(settings_of(OmegaConf.to_container(config, resolve=True)))
    outputs = [key for key in settings if key.endswith(("default_local_dir", "save_path")) and settings[key]]
    return settings | {key: os.path.abspath(settings[key]) for key in outputs}


@pytest.fixture
def stored(guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def store(*overrides):
        first = guard(*overrides)
        anchor_paths_and_keep_links(first.asked, teachers_of(first.config))
        store_asked(first.asked, tmp_path)
        return tmp_path / "config.yaml"

    return store


@pytest.mark.parametrize("launch", [(), (f"{MODEL}.path={{dropout}}", "verl_opd.trial=lr-1")], ids=["plain", "a trial"])
def test_an_override_acts_as_on_the_command(guard, stored, inspector, files, launch):
    file = stored(*launch)
    for change in OVERRIDES:
        again = apply_guards(loaded(file, change.format(**files)), inspector, launching=True)
        assert as_run(again.config) == as_run(guard(*launch, change).config), change


def test_it_is_launched_from_any_folder_and_keeps_a_variable_unread(stored, inspector, tiny, tmp_path, monkeypatch):
    shutil.copy(tiny.data, tmp_path / "train.parquet")
    monkeypatch.setenv("MINE", "secret")
    file = stored("+names.data=train", "data.train_files=${{names.data}}.parquet", "+names.key=${{oc.env:MINE}}")
    monkeypatch.chdir("/")
    config = apply_guards(loaded(file, "trainer.experiment_name=b"), inspector, launching=False).config
    assert config.data.train_files == f"{tmp_path}/train.parquet" and "secret" not in file.read_text()
    assert config.trainer.default_local_dir == f"{tmp_path}/checkpoints/verl_opd/b"


def test_a_later_version_is_refused(stored, inspector):
    with pytest.raises(UserError, match="format version 2"):
        apply_guards(loaded(stored(), "verl_opd.version=2"), inspector, launching=False)


def test_a_resolved_config_of_an_earlier_release_follows_its_overrides(inspector, tiny, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "e2e" / "released" / "format_1.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    earlier = OmegaConf.load("run/config.yaml")
    size = earlier.data.train_batch_size
    # As a launch with the default folder, one update a batch and no validation stored it.
    earlier.trainer.merge_with(
        {"default_local_dir": f"{tmp_path}/checkpoints/verl_opd/opd_pg", "val_before_train": False, "test_freq": -1}
    )
    earlier.trainer.keep_best.merge_with({"count": None, "metric": None})
    earlier.data.merge_with({"val_files": earlier.data.train_files, "val_max_samples": size})
    earlier.actor_rollout_ref.actor.ppo_mini_batch_size = size
    OmegaConf.save(earlier, "config.yaml")
    changes = "data.max_response_length=64", f"data.train_batch_size={size // 2}", f"data.val_files={tiny.data}"
    changes += "trainer.experiment_name=other", "trainer.max_reward_seconds=5"
    config = apply_guards(loaded("config.yaml", *changes), inspector, launching=False).config
    expected = {
        f"{ROLLOUT}.response_length": 64,
        f"{ACTOR}.ppo_mini_batch_size": size // 2,
        "data.val_max_samples": -1,
        "trainer.val_before_train": True,
        "trainer.default_local_dir": f"{tmp_path}/checkpoints/verl_opd/other",
        "trainer.max_reward_seconds": 5,
    }
    assert {key: OmegaConf.select(config, key) for key in expected} == expected


def test_a_typed_secret_is_not_stored_and_is_asked_for_again(stored, inspector):
    key = "ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN"
    file = stored(f"+{key}=hf_abc")
    assert "hf_abc" not in file.read_text()
    with pytest.raises(UserError, match=f"{key} held a secret"):
        apply_guards(loaded(file), inspector, launching=False)
    assert all(apply_guards(loaded(file, each), inspector, launching=False) for each in (f"{key}=hf_abc", f"~{key}"))
