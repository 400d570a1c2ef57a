"""The selftest takes how a launch runs, and none of what it trains."""

import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import ACTOR, ROLLOUT, TEACHER
from verl_opd.errors import UserError
from verl_opd.integration.launch import composing
from verl_opd.integration.selftest.command import read_launch
from verl_opd.selftest.materials import shape_for
from verl_opd.selftest.report import lines_of_setup

MODEL, MEGATRON = "actor_rollout_ref.model", f"{ACTOR}.megatron"
ENVIRONMENT = "ray_kwargs.ray_init.runtime_env.env_vars"


@pytest.fixture(autouse=True)
def quick_configs(monkeypatch):
    monkeypatch.setattr(composing, "compose", lambda overrides: config_with(*overrides))


def setup_for(*overrides):
    return read_launch(overrides)[1]


def test_the_engine_and_devices_are_taken_and_the_rest_is_named():
    how = {"trainer.nnodes": 2, f"{ROLLOUT}.name": "sglang", f"{ACTOR}.fsdp_config.param_offload": True}
    what = {
        f"{MODEL}.path": "Qwen/Qwen3-4B",
        f"{ACTOR}.optim.lr": 1,
        f"{ROLLOUT}.top_p": 0.5,
        f"{TEACHER}.url": "http://a",
    }
    setup = setup_for("algorithm=opd_grpo", *(f"{key}={value}" for key, value in (how | what).items()))
    assert (setup.taken, setup.left_out) == (how, sorted(what))
    assert setup.config.verl_opd.preset == "opd" and setup.config.actor_rollout_ref.rollout.top_p == 1


def test_a_misspelt_key_is_refused_and_not_left_out():
    with pytest.raises(UserError, match=r"trainer\.nnodes"):
        setup_for("+trainer.nnode=2")


def test_a_recipes_own_settings_are_taken():
    launch, setup = config_with("recipe=qwen3_1p7b_megatron"), setup_for("recipe=qwen3_1p7b_megatron")
    assert setup.config.actor_rollout_ref.actor.strategy == "megatron" and not setup.config.actor_rollout_ref.model.path
    assert OmegaConf.select(setup.config, MEGATRON) == OmegaConf.select(launch, MEGATRON)


def test_the_first_pooled_teacher_lends_its_engine():
    big = "+distillation.teacher_models.big"
    near = f"{TEACHER}.placement=colocated", f"{TEACHER}.inference.tensor_model_parallel_size=3"
    setup = setup_for("algorithm=opd", *near, f"{big}.placement=pool", f"{big}.inference.tensor_model_parallel_size=4")
    assert setup.taken == {f"{TEACHER}.placement": "pool", f"{TEACHER}.inference.tensor_model_parallel_size": 4}
    assert shape_for(setup.config)["num_key_value_heads"] == 4


def test_a_pool_shrinks_to_whole_servers_of_that_teacher():
    pools = (f"{TEACHER}.placement=pool", f"{TEACHER}.inference.tensor_model_parallel_size=4")
    assert setup_for("algorithm=opd", *pools, "distillation.n_gpus_per_node=6").config.distillation.n_gpus_per_node == 4


def test_the_student_is_tied_as_the_users_is(tiny):
    paths = tiny.student, tiny.tied_student, "Nobody/Absent", "null"
    assert [setup_for("algorithm=opd", f"{MODEL}.path={path}").is_tied for path in paths] == [False, True, True, True]


def test_what_fits_only_the_users_model_stays_behind():
    own = (
        f"{MEGATRON}.use_dist_checkpointing",
        f"{MEGATRON}.override_transformer_config.num_layers_in_last_pipeline_stage",
    )
    setup = setup_for("algorithm=opd", "model_engine=megatron", *(f"++{key}=1" for key in (*own, f"{MODEL}.lora.rank")))
    assert not setup.taken and not setup.adapter_rank and setup.left_out == sorted([*own, f"{MODEL}.lora.rank"])


def test_an_engines_limits_stay_behind_since_they_fit_the_users_lengths():
    limits = f"{ROLLOUT}.engine_kwargs.vllm.max_model_len", f"{ROLLOUT}.max_num_seqs"
    assert setup_for("algorithm=opd", *(f"++{key}=16" for key in limits)).left_out == sorted(limits)


def test_a_link_is_followed_and_a_secret_is_not_shown():
    secrets = f"+{ENVIRONMENT}.HF_TOKEN=hf_4711", f"+{ENVIRONMENT}.WANDB_API_KEY=${{oc.env:NOT_SET_HERE}}"
    setup = setup_for("algorithm=opd", "data.train_batch_size=3", "trainer.nnodes=${data.train_batch_size}", *secrets)
    text = "\n".join(lines_of_setup(setup))
    assert setup.config.trainer.nnodes == 3 and setup.taken[f"{ENVIRONMENT}.HF_TOKEN"] == "hf_4711"
    assert "HF_TOKEN=<hidden>" in text and "4711" not in text


@pytest.mark.parametrize(("tensor", "stages", "chunks", "experts", "rollout"), [(1, 1, 1, 1, 1), (8, 3, 2, 4, 5)])
def test_every_parallel_size_divides_the_models(tensor, stages, chunks, experts, rollout):
    sizes = {"tensor": tensor, "pipeline": stages, "virtual_pipeline": chunks, "expert": experts}
    overrides = [f"{MEGATRON}.{name}_model_parallel_size={size}" for name, size in sizes.items()]
    overrides += ["model_engine=megatron", f"{ROLLOUT}.tensor_model_parallel_size={rollout}"]
    shape = shape_for(setup_for("algorithm=opd", *overrides).config)
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        assert shape[name] % tensor == shape[name] % rollout == 0
    assert shape["num_hidden_layers"] % (stages * chunks) == 0 and shape.get("num_experts", 1) == experts
