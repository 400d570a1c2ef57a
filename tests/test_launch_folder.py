"""Which paths of a config are tied to the launch's folder. tests/e2e/test_cluster.py runs with them."""

from itertools import permutations

import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import ROLLOUT, TEACHER
from verl_opd.config.paths import anchor_paths, anchor_paths_and_keep_links
from verl_opd.config.teachers import teachers_of

MODEL = "actor_rollout_ref.model"
# The key: what is typed, and what it becomes.
PATHS = {
    f"{MODEL}.path": ("./student", "{}/student"),
    f"{MODEL}.tokenizer_path": ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B"),
    f"{MODEL}.lora_adapter_path": ("student/../student", "{}/student/../student"),
    f"{TEACHER}.model_path": ("student", "{}/student"),
    "data.train_files": ("[a.parquet,/b.parquet,~/c.parquet]", ["{}/a.parquet", "/b.parquet", "~/c.parquet"]),
    "data.val_files": ("'*.parquet'", "{}/*.parquet"),
    "data.prompt_key": ("student", "student"),
    "data.custom_cls.path": ("pkg://my.module", "pkg://my.module"),
    "reward.custom_reward_function.path": ("file://mine.py", "file://{}/mine.py"),
    f"{ROLLOUT}.multi_turn.function_tool_path": ("mine.py", "{}/mine.py"),
    f"{TEACHER}.prompt_fn": ("mine.py:hint", "{}/mine.py:hint"),
    "openenv.action_fn": ("mine.py:act", "{}/mine.py:act"),
    "openenv.observation_fn": ("my.module:see", "my.module:see"),
    "trainer.resume_from_path": ("student", "{}/student"),
    "trainer.rollout_data_dir": ("not/there/yet", "{}/not/there/yet"),
}


def anchored(folder, monkeypatch, *overrides):
    (folder / "student").mkdir(parents=True)
    (folder / "a.parquet").touch()
    (folder / "mine.py").touch()
    config = config_with("algorithm=opd", *(f"{key}={typed}" for key, (typed, _) in PATHS.items()), *overrides)
    monkeypatch.chdir(folder)
    anchor_paths(config, teachers_of(config))
    return config


@pytest.mark.parametrize("name", ["plain", "a ${b} c"])
def test_relative_paths_mean_the_launchs_folder(tmp_path, monkeypatch, name):
    folder = tmp_path / name
    config = anchored(folder, monkeypatch)
    for key, (_, right) in PATHS.items():
        filled = [each.format(folder) for each in right] if isinstance(right, list) else right.format(folder)
        got = OmegaConf.select(config, key)
        assert (got if isinstance(got, str) else list(got)) == filled, key
    assert config.trainer.default_local_dir == f"{folder}/checkpoints/verl_opd/opd"


def test_a_served_model_keeps_the_name_that_its_server_knows(tmp_path, monkeypatch):
    config = anchored(tmp_path, monkeypatch, f"{TEACHER}.url=http://teacher")
    assert config.distillation.teacher_models.teacher_model.model_path == "student"


def test_a_served_models_own_template_is_found_from_every_node(tmp_path, monkeypatch):
    config = anchored(tmp_path, monkeypatch, f"{TEACHER}.url=http://teacher", f"{TEACHER}.chat_template=own")
    assert config.distillation.teacher_models.teacher_model.model_path == f"{tmp_path}/student"


def test_in_a_ray_job_each_node_reads_its_own_copy(tmp_path, monkeypatch):
    config = anchored(tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0", monkeypatch)
    assert config.actor_rollout_ref.model.path == "./student"


@pytest.mark.parametrize("order", permutations(["default_local_dir", "rollout_data_dir", "validation_data_dir"]))
def test_a_stored_path_that_starts_with_another_gets_the_launchs_folder_once(tmp_path, monkeypatch, order):
    first, second, third = (f"trainer.{name}" for name in order)
    config = config_with("algorithm=opd")
    for key, link in {
        first: "out/${trainer.experiment_name}",
        second: f"${{{first}}}",
        third: f"${{{second}}}/x",
    }.items():
        OmegaConf.update(config, key, link)
    monkeypatch.chdir(tmp_path)
    anchor_paths_and_keep_links(config, ())
    config.trainer.experiment_name = "next"
    found = [OmegaConf.select(config, key) for key in (first, second, third)]
    assert found == [f"{tmp_path}/out/next", f"{tmp_path}/out/next", f"{tmp_path}/out/next/x"]
