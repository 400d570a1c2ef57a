"""What a launch makes of a verl that is broken or untested, with a preset and without."""

import os
import subprocess
import sys
from types import SimpleNamespace

import hydra
import pytest
from omegaconf import OmegaConf

from hydra_plugins import verl_opd_presets
from tests.contract.test_seams import TRAINER
from tests.support.configs import config_with
from verl_opd.cli.main import main
from verl_opd.config.other_verl import keys_of_only_one_verl
from verl_opd.integration import contract
from verl_opd.integration.launch import hooks, inspector
from verl_opd.integration.launch.composing import compose


@pytest.fixture
def use_the_copy(copy_of_verl, monkeypatch):
    def use():
        of_the_copy = contract.Contract(copy_of_verl)
        for module in (contract, inspector):
            monkeypatch.setattr(module, "installed_contract", lambda: of_the_copy)

    return use


@pytest.mark.e2e
def test_main_ppo_refuses_a_verl_with_a_seam_removed(copy_of_verl, edit, tmp_path):
    """Our hook on the registry fails, and Hydra would fail on the key."""
    edit("trainer/ppo/core_algos.py", "POLICY_LOSS_REGISTRY", "RENAMED")
    edit("trainer/ppo/core_algos.py", "register_adv_est", "renamed")
    edit(TRAINER, "_balance_batch", "_balance")
    path = os.pathsep.join(filter(None, [str(copy_of_verl.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "algorithm=opd", "hardware=cpu", "trainer.no_such_key=1"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr and "ray init" not in run.stdout
    for name in ("PPOTrainer._balance_batch", "core_algos.register_adv_est", "core_algos.POLICY_LOSS_REGISTRY"):
        assert f"{name} is missing" in run.stderr
    assert "The nearest version that works is verl 0.9.1" in run.stderr


def test_every_way_to_launch_with_a_preset_is_refused_and_none_without(edit, use_the_copy, capsys, tmp_path):
    stock, preset, missing = config_with(), config_with("algorithm=opd"), "PPOTrainer._validate is missing"
    edit(TRAINER, "def _validate(", "def validate(")
    use_the_copy()
    for command in (["check"], ["eval"], ["generate", "out.parquet"], ["selftest"]):
        assert main([*command, "algorithm=opd"]) == 1 and missing in capsys.readouterr().err
    OmegaConf.save(preset, tmp_path / "stored.yaml")
    for arguments in (["recipe=demo"], [f"--config-path={tmp_path}", "--config-name=stored"]):
        with pytest.raises(SystemExit, match=missing):
            compose(arguments)
    verls = SimpleNamespace(run_ppo=lambda config: "ran", validate_config=lambda config, *, later: later)
    hooks.wrap_run_ppo(verls)
    hooks.wrap_validate_config(verls)
    for call in (verls.run_ppo, verls.validate_config):
        with pytest.raises(SystemExit, match=missing):
            call(preset)
    assert verls.run_ppo(stock) == "ran" and verls.validate_config(stock, later=7) == 7
    assert "verl_opd" not in compose(["hardware=cpu"])


def test_a_preset_is_refused_where_verl_has_not_loaded_the_plugin(monkeypatch):
    monkeypatch.delitem(sys.modules, "verl_opd.integration.plugin")
    with pytest.raises(SystemExit, match="unset VERL_USE_EXTERNAL_PLUGINS"):
        compose(["algorithm=opd"])


@pytest.mark.parametrize(
    "primary",
    ["steps: 1", "defaults: [_self_]\nsteps: 1", "defaults: [{recipe: theirs}, _self_]\nsteps: 1"],
    ids=["no defaults", "no model_engine", "a group with the name of ours"],
)
def test_another_verls_config_composes_as_without_the_package(primary, tmp_path, monkeypatch):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "theirs.yaml").write_text("name: theirs")
    (tmp_path / "ppo_trainer.yaml").write_text(primary)

    def composed(verls_configs):
        monkeypatch.setattr(sys.modules[verl_opd_presets.__name__], "_verl_configs", lambda: verls_configs)
        with hydra.initialize_config_dir(str(tmp_path), version_base=None):
            whole = hydra.compose("ppo_trainer", return_hydra_config=True)
        return "hardware" in whole.hydra.runtime.choices, {key: whole[key] for key in whole if key != "hydra"}

    has_slots, config = composed(tmp_path.resolve())
    assert has_slots and (False, config) == composed(None)


def test_a_key_that_only_one_of_two_verls_has_is_no_change_of_the_users():
    verls = {"actor": {"lr": 1, "later": False, "chosen": 0, "options": {}}}
    stored = {
        "actor": {"lr": 1, "former": {"mode": "off"}, "typed": 3, "options": {"mine": 1}},
        "mine": 2,
        "verl_opd": {"typed": ["actor.typed"]},
    }
    now = OmegaConf.create({"actor": {"lr": 2, "later": False, "chosen": 5, "options": {}}})
    assert keys_of_only_one_verl(stored, now, verls) == {"actor.former.mode", "actor.later"}
    assert keys_of_only_one_verl(stored, now, {"actor": {"lr": 1, "options": {}}}) == set()
