"""The shipped configs, and verl's own beside them."""

import hydra
import pytest
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, ROLLOUT, TEACHER
from verl_opd.cli.main import main
from verl_opd.integration import plugin
from verl_opd.integration.launch.composing import compose
from verl_opd.integration.launch.start import guard_launch
from verl_opd.paths import CONFIGS

SHIPPED = [
    f"{path.parent.name}={path.stem}"
    for group in ("algorithm", "recipe")
    for path in sorted((CONFIGS / group).glob("*.yaml"))
]
MODEL, OPTIM, VAL = "actor_rollout_ref.model.path", f"{ACTOR}.optim", f"{ROLLOUT}.val_kwargs"
QWEN3 = {
    f"{ACTOR}.ppo_epochs": 1,
    f"{OPTIM}.lr": 2e-5,
    f"{OPTIM}.betas": [0.9, 0.999],
    f"{OPTIM}.weight_decay": 0.01,
    f"{OPTIM}.clip_grad": 1.0,
    f"{OPTIM}.lr_warmup_steps": 10,
    f"{ROLLOUT}.temperature": 1.0,
    f"{ROLLOUT}.seed": 42,
    f"{VAL}.n": 16,
    f"{VAL}.temperature": 0.6,
    f"{VAL}.top_p": 1.0,
    "trainer.test_freq": 20,
    "trainer.keep_best.count": 3,
    "trainer.keep_best.metric": "val-core/aime24/acc/mean@16",
    f"{LOSS}.topk": 64,
    f"{ACTOR}.use_kl_loss": False,
    f"{ACTOR}.loss_agg_mode": "token-mean",
    f"{ACTOR}.strategy": "fsdp2",
    "data.max_prompt_length": 1024,
}
ONE_GPU = QWEN3 | {
    MODEL: "Qwen/Qwen3-1.7B-Base",
    f"{TEACHER}.model_path": "Qwen/Qwen3-4B",
    "trainer.n_gpus_per_node": 1,
    f"{LOSS}.loss_mode": "mixed_kl",
    "data.max_response_length": 7168,
    f"{ACTOR}.ppo_mini_batch_size": 128,
}
DR_GRPO = {
    "algorithm.adv_estimator": "dr_grpo",
    "distillation.enabled": False,
    "data.train_batch_size": 128,
    f"{ROLLOUT}.n": 8,
    f"{ACTOR}.ppo_mini_batch_size": 16,
    f"{OPTIM}.lr": 1e-6,
    f"{OPTIM}.betas": [0.9, 0.95],
    f"{OPTIM}.weight_decay": 0,
    f"{ACTOR}.clip_ratio_low": 0.2,
    f"{ACTOR}.clip_ratio_high": 0.2,
    f"{ACTOR}.clip_ratio_c": 1e9,
    f"{ACTOR}.use_kl_loss": False,
    "data.max_prompt_length": 1024,
    "data.max_response_length": 3000,
    f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm",
    f"{ACTOR}.loss_scale_factor": 3000,
    "trainer.test_freq": 16,
    "trainer.total_epochs": 20,
    f"{VAL}.temperature": 0,
    f"{VAL}.n": 1,
    "reward.custom_reward_function.reward_kwargs.zero_if_truncated": True,
}
DEMO = {
    MODEL: "HuggingFaceTB/SmolLM2-135M",
    f"{TEACHER}.model_path": "HuggingFaceTB/SmolLM2-360M-Instruct",
    f"{LOSS}.loss_mode": "mixed_kl",
    f"{LOSS}.tail": "bucket",
    f"{ROLLOUT}.name": "transformers",
    f"{OPTIM}.lr": 1e-4,
    "data.train_batch_size": 8,
}
PINNED = {
    "algorithm=opd": {
        f"{ROLLOUT}.name": "vllm",
        f"{ACTOR}.strategy": "fsdp2",
        f"{OPTIM}.lr": "auto",
        f"{LOSS}.loss_mode": "reverse_kl",
        f"{LOSS}.topk": 64,
        f"{LOSS}.tail": "auto",
        f"{ACTOR}.ppo_mini_batch_size": 128,
        "data.train_batch_size": 128,
        f"{ACTOR}.use_dynamic_bsz": True,
        f"{ACTOR}.use_kl_loss": False,
        "algorithm.adv_estimator": "opd",
    },
    "recipe=demo": DEMO | {"data.max_response_length": 14, f"{OPTIM}.lr": 7e-5, f"{ACTOR}.ppo_epochs": 2},
    "recipe=demo_openenv": DEMO | {"openenv.app": "verl_opd.demo.game:app", "openenv.max_turns": 3},
    "recipe=demo_cross_tokenizer": DEMO | {MODEL: "openai-community/gpt2", f"{TEACHER}.alignment": "auto"},
    "recipe=demo_openenv_cross_tokenizer": DEMO | {MODEL: "openai-community/gpt2", "openenv.max_turns": 3},
    "recipe=nemo_qwen3_4b": QWEN3
    | {
        MODEL: "Qwen/Qwen3-4B-Base",
        f"{TEACHER}.model_path": "Qwen/Qwen3-32B",
        f"{LOSS}.loss_mode": "reverse_kl",
        f"{LOSS}.tail": "renormalize",
        "data.train_batch_size": 512,
        f"{ACTOR}.ppo_mini_batch_size": 512,
        f"{ROLLOUT}.n": 1,
        "data.max_response_length": 20480 - 1024,
        "trainer.total_training_steps": 500,
        "trainer.nnodes": 2,
        "trainer.n_gpus_per_node": 8,
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.gpu_memory_utilization": 0.7,
    },
    "recipe=sdpo": {
        f"{ACTOR}.ppo_epochs": 1,
        f"{OPTIM}.lr": 1e-5,
        f"{LOSS}.loss_mode": "jsd",
        f"{LOSS}.reverse_weight": 0.5,
        f"{LOSS}.support": "student_topk",
        f"{LOSS}.topk": 100,
        f"{LOSS}.tail": "bucket",
        f"{TEACHER}.placement": "self",
        f"{TEACHER}.ema": 0.05,
        f"{TEACHER}.prompt_fn": "successful_sibling",
        f"{ROLLOUT}.n": 8,
        f"{ACTOR}.ppo_mini_batch_size": 32,
    },
    "recipe=qwen3_1p7b": ONE_GPU,
    "recipe=qwen3_1p7b_two_stage": ONE_GPU | {"distillation.off_policy.share": 1, "distillation.off_policy.steps": 50},
    "recipe=qwen3_1p7b_megatron": ONE_GPU
    | {f"{ACTOR}.strategy": "megatron", "actor_rollout_ref.ref.megatron.param_offload": True}
    | {
        f"{ACTOR}.megatron.override_transformer_config.recompute_{key}": value
        for key, value in {"granularity": "full", "method": "uniform", "num_layers": 1}.items()
    },
    "recipe=qwen3_1p7b_grpo": ONE_GPU
    | {
        "algorithm.adv_estimator": "opd_grpo",
        f"{LOSS}.loss_mode": None,
        f"{ROLLOUT}.n": 8,
        f"{OPTIM}.lr": 2e-6,
        f"{ACTOR}.ppo_mini_batch_size": 32,
    },
    "recipe=dr_grpo_math_1p5b": DR_GRPO
    | {MODEL: "Qwen/Qwen2.5-Math-1.5B", "data.train_files": "data/math_12k.parquet"},
    "recipe=dr_grpo_math_7b": DR_GRPO
    | {MODEL: "Qwen/Qwen2.5-Math-7B", "data.train_files": "data/math_lvl3to5_8k.parquet"},
    "recipe=dr_grpo_r1_1p5b": DR_GRPO
    | {MODEL: "Qwen/Qwen2.5-1.5B", "reward.custom_reward_function.reward_kwargs.zero_if_truncated": False},
}


@pytest.mark.parametrize("choice", [choice for choice in SHIPPED if choice.startswith("recipe")] + ["algorithm=opd"])
def test_resolved_values(choice):
    config = config_with(choice)
    assert {key: OmegaConf.select(config, key) for key in PINNED[choice]} == PINNED[choice]


@pytest.mark.parametrize(
    ("choice", "engine"),
    [
        (choice, engine)
        for choice in SHIPPED
        for engine in ("dp", "megatron")
        if engine == "megatron" or "megatron" not in choice
    ],
)
def test_composes_and_builds_verls_dataclasses(choice, engine):
    config = config_with(choice, f"model_engine={engine}")
    OmegaConf.resolve(config)
    sections = (config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.algorithm, config.distillation)
    actor, *others = map(omega_conf_to_dataclass, sections)
    assert actor.strategy == actor.engine.strategy == {"dp": "fsdp2"}.get(engine, engine)
    assert all(type(built).__name__.endswith("Config") for built in others)


@pytest.mark.parametrize(
    "overrides", [[], ["model_engine=megatron", "distillation.enabled=true", "algorithm.adv_estimator=grpo"]]
)
def test_a_stock_config_is_the_same_without_the_package(overrides, monkeypatch):
    with_package = compose(overrides)
    monkeypatch.setitem(Plugins.instance().plugin_type_to_subclass_list, SearchPathPlugin, [])
    with pytest.raises(hydra.errors.ConfigCompositionException):
        compose(["algorithm=opd"])
    assert OmegaConf.to_yaml(compose(overrides)) == OmegaConf.to_yaml(with_package)


def test_other_hydra_applications_are_left_alone(tmp_path):
    (tmp_path / "ppo_trainer.yaml").write_text("recipe: mine")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        assert hydra.compose("ppo_trainer", ["recipe=demo"]) == {"recipe": "demo"}


def test_a_hook_that_fails_says_nothing_until_it_stops_a_presets_launch(caplog, capsys, monkeypatch):
    monkeypatch.setattr(plugin, "_failures", {})
    plugin._on_import("json", "no_such_module:install")
    assert not caplog.records and capsys.readouterr() == ("", "")
    with pytest.raises(SystemExit, match=r"could not hook into verl \(no_such_module:install: No module"):
        guard_launch(config_with("algorithm=opd"))
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["check"], ["selftest"], ["eval"], ["generate", "answers.parquet"]], ids=str)
def test_each_command_names_a_failed_hook_and_not_the_refusals_that_follow(command, capsys, monkeypatch):
    monkeypatch.setattr(plugin, "_failures", {"entry point": ModuleNotFoundError("No module named 'wrapt'")})
    assert main([*command, "algorithm=opd", "algorithm.adv_estimator=unregistered"]) == 1
    said = capsys.readouterr().err
    assert "could not hook into verl (entry point: No module named 'wrapt')" in said and "unregistered" not in said


@pytest.mark.parametrize(
    ("recipe", "scores"),
    [("dr_grpo_r1_1p5b", [0, 0, 1, 0]), ("dr_grpo_math_7b", [1, 0, 0, 0]), ("nemo_qwen3_4b", [1, 1, 1, 1])],
)
def test_a_recipe_takes_the_answer_where_its_original_does(recipe, scores):
    from verl.trainer.ppo.reward import get_custom_reward_fn

    reward = get_custom_reward_fn(config_with(f"recipe={recipe}"))
    responses = r"\boxed{42}", "<answer> 42 </answer>", "Easy. </think> <answer> 42 </answer>", "The answer is 42."
    assert [reward(data_source="", solution_str=each, ground_truth="42") for each in responses] == scores
