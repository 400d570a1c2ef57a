"""Secrets stay out of what a run stores and uploads, and a run on one machine stays off the network."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray
from omegaconf import OmegaConf
from ray._private import ray_constants, services

from tests.support.configs import config_with
from verl_opd.integration.driver.tracking import keep_secrets_from_loggers
from verl_opd.integration.launch.loopback import on_loopback_if_alone
from verl_opd.secrecy import HIDDEN, hide_secrets

SWITCH = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "api_key", "apikey", "AWS_SECRET_ACCESS_KEY", "password"]
)
def test_a_secret_is_hidden_by_its_name(name):
    assert hide_secrets({"a": {name: "abc", "b": [{name: "abc"}]}}) == {"a": {name: HIDDEN, "b": [{name: HIDDEN}]}}


def test_an_exported_secret_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-12345678")
    assert hide_secrets({"auth": "Bearer sk-12345678", "other": "sk-1"}) == {"auth": HIDDEN, "other": "sk-1"}


def test_a_login_in_a_url_is_hidden():
    assert hide_secrets({"judge": "https://me:pw@host/v1"}) == {"judge": f"https://{HIDDEN}@host/v1"}


@pytest.mark.parametrize("launch", [["algorithm=opd"], ["recipe=qwen3_1p7b_megatron"], ["recipe=demo_openenv"]])
def test_no_setting_is_taken_for_a_secret(launch):
    tree = OmegaConf.to_container(config_with(*launch), resolve=True)
    tree["others"] = {"eos_token": "</s>", "api_key_env": "MINE", "api_key": "${oc.env:MINE}", "prompt_key": "a"}
    tree["openenv"]["headers_from_env"] = {"Authorization": "MINE"}
    assert hide_secrets(tree) == tree


def test_a_logger_gets_no_secret():
    class Tracking:
        def __init__(self, project_name, config=None):
            self.config = config

    keep_secrets_from_loggers(SimpleNamespace(Tracking=Tracking))
    assert Tracking("a", config={"trainer": {}, "token": "abc"}).config == {"trainer": {}, "token": HIDDEN}


@pytest.mark.parametrize(
    ("overrides", "is_alone"),
    [((), True), (("trainer.nnodes=2",), False), (("+ray_kwargs.ray_init.address=head:6379",), False)],
)
def test_a_ray_of_the_launchs_own_takes_loopback_for_its_address(overrides, is_alone, monkeypatch):
    for name in (SWITCH, "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "find_bootstrap_address", lambda folder: None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "10.0.0.7")
    child = [sys.executable, "-c", f"import os; print(os.environ.get('{SWITCH}'))"]
    with on_loopback_if_alone(config_with("algorithm=opd", *overrides)):
        assert ray.util.get_node_ip_address() == ("127.0.0.1" if is_alone else "10.0.0.7")
        assert subprocess.check_output(child, text=True).strip() == ("0" if is_alone else "None")
    assert ray.util.get_node_ip_address() == "10.0.0.7" and SWITCH not in os.environ
