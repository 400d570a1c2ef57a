"""What the guards rewrite, warn about and print."""

import random

import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_reference_policy

from tests.support.runs import ACTOR, LOSS, ROLLOUT, TEACHER
from verl_opd.cli.main import main
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL = "actor_rollout_ref.model"
CORRECTION = "algorithm.rollout_correction"
SAID = {
    f"algorithm=dr_grpo {ACTOR}.ppo_mini_batch_size=1": (
        "8 prompts × 8 samples = 64 sequences; 8 gradient steps per policy iteration"
    ),
    f"{LOSS}.loss_mode=k3": "whose gradient follows FORWARD KL",
    f"{ACTOR}.ppo_mini_batch_size=2": "skipped: a direct loss never reads it",
    "algorithm=opd_pg": "skipped: with one update per batch the ratio is exactly 1",
    f"algorithm=opd_pg {ACTOR}.ppo_epochs=2": "runs: actor_rollout_ref.actor.ppo_epochs=2",
    f"{ACTOR}.ppo_mini_batch_size=2 trainer.v1.trainer_mode=colocate_async": "runs: data.train_batch_size=8",
    "trainer.v1.trainer_mode=colocate_async": "token importance weights",
    f"trainer.v1.trainer_mode=colocate_async {CORRECTION}.rollout_is=null": "go uncorrected",
    f"{ACTOR}.use_kl_loss=true": "reference  loaded and run",
    "algorithm=opd_grpo algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0": "neither loaded nor run",
    f"{LOSS}.use_task_rewards=true": "algorithm.adv_estimator=grpo: ",
    f"algorithm=opd_pg {LOSS}.loss_mode=jsd": "on the teacher term (coef 1, discount 0, clip null) + jsd",
    f"{MODEL}.use_fused_kernels=true": "use_fused_kernels=false: ",
    f"{MODEL}.path={{scaled}}": "builds its logits, since it changes the logits after the head",
    f"{MODEL}.lora_rank=4 {MODEL}.target_modules=[q_proj,lm_head]": "since LoRA is on its head",
    f"{ACTOR}.ppo_max_token_len_per_gpu=8": "ppo_max_token_len_per_gpu=42: ",
    f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=3": "log_prob_micro_batch_size_per_gpu=3: ",
    f"{TEACHER}.placement=pool {ROLLOUT}.temperature=0.7": "at temperature 1 (servers give no other)",
    "distillation.nnodes=1": "in a pool of 1 device",
    f"algorithm=opd_grpo {ROLLOUT}.n=1": "groups of one",
    f"{MODEL}.path={{base_student}}": "Pure reverse KL barely teaches a student to stop",
    f"{MODEL}.path={{base_student}} distillation.merge_stop_tokens=false": "punished for stopping",
    f"{MODEL}.path={{base_student}} {TEACHER}.model_path={{dollar_template}}": f"{MODEL}.tokenizer_path=",
    f"{TEACHER}.model_path={{other_template}}": "reads its own chat template",
    f"{MODEL}.path={{dropout}}": f"{MODEL}.override_config.attention_dropout=0.0: rollouts are sampled",
    "trainer.total_training_steps=31": "trainer.total_epochs=31: 30 would end the run",
}


@pytest.mark.parametrize("overrides", SAID)
def test_the_plan_says(guard, overrides):
    assert SAID[overrides] in guard(*overrides.split()).plan


def test_the_usual_plan_is_about_ten_lines_with_no_warning(guard):
    plan = guard("data.val_files={answered}").plan
    assert len(plan.splitlines()) == 11 and "warning" not in plan


CHOICES = {
    "algorithm": ["opd", "opd_pg", "opd_grpo", "dr_grpo"],
    "trainer.v1.trainer_mode": ["sync", "colocate_async", "separate_async"],
    "algorithm.force_on_policy_ratio": ["auto", "true", "false"],
    "algorithm.use_kl_in_reward": ["true"],
    "algorithm.kl_ctrl.kl_coef": [0],
    "algorithm.seq_logprob_error_threshold": [2],
    "algorithm.adv_estimator": ["opd", "grpo", "opd_grpo"],
    f"{CORRECTION}.rollout_is": ["token", "null"],
    f"{CORRECTION}.rollout_is_batch_normalize": ["true"],
    f"{CORRECTION}.bypass_mode": ["true"],
    f"{ACTOR}.use_kl_loss": ["true"],
    f"{ACTOR}.kl_loss_coef": [0],
    f"{ACTOR}.ppo_mini_batch_size": [2, 3, 8],
    f"{ACTOR}.ppo_epochs": [2],
    f"{ROLLOUT}.calculate_log_probs": ["false"],
    f"{LOSS}.loss_mode": ["k1", "k3", "jsd", "null"],
    f"{LOSS}.use_policy_gradient": ["true", "false"],
    f"{LOSS}.use_task_rewards": ["true", "false"],
    f"{LOSS}.support": ["full"],
    f"{LOSS}.tail": ["sampled", "bucket"],
    f"{TEACHER}.placement": ["pool", "colocated"],
    "distillation.nnodes": [1],
}


@pytest.mark.parametrize("seed", range(80))
def test_any_combination_is_refused_by_name_or_consistent_and_settled(guard, inspector, seed):
    rng = random.Random(seed)
    keys = {"algorithm", "trainer.v1.trainer_mode", *rng.sample(sorted(CHOICES), rng.randint(2, 7))}
    try:
        guarded = guard(
            *(f"{key}={rng.choice(CHOICES[key])}" for key in sorted(keys)), "data.filter_overlong_prompts=false"
        )
    except Refused as refused:
        assert all(any(key in text for key in CHOICES if "." in key) for text in refused.refusals), refused
        return
    config = guarded.config
    spec, algorithm, actor = spec_of(config), config.algorithm, config.actor_rollout_ref.actor
    correction, loss = algorithm.rollout_correction, config.distillation.distillation_loss
    taught = config.distillation.enabled
    reference_counts = (actor.use_kl_loss and actor.kl_loss_coef) or (
        algorithm.use_kl_in_reward and algorithm.kl_ctrl.kl_coef
    )
    assert bool(need_reference_policy(config)) == bool(reference_counts)
    rewarded = algorithm.adv_estimator != "opd" and not (taught and loss.use_task_rewards is False)
    teacher_in_advantage = taught and (algorithm.adv_estimator == "opd_grpo" or loss.use_policy_gradient)
    assert rewarded or taught
    assert bool(spec.teachers) == bool(teacher_in_advantage or (taught and loss.loss_mode))

    corrected = bool(correction.rollout_is or algorithm.seq_logprob_error_threshold)
    one_update = actor.ppo_mini_batch_size == 8 and actor.ppo_epochs == 1
    read_in_loss = rewarded or teacher_in_advantage or corrected
    read_before_loss = algorithm.use_kl_in_reward or (correction.rollout_is and correction.rollout_is_batch_normalize)
    needed = read_before_loss or (read_in_loss and not one_update) or algorithm.force_on_policy_ratio is False
    if correction.bypass_mode:  # the sampler serves as the old policy, but is not comparable with a teacher
        has_term = algorithm.adv_estimator == "opd_grpo" or (
            algorithm.adv_estimator == "opd" and loss.use_policy_gradient and loss.loss_mode not in ("k1", "k3")
        )
        needed = has_term and not one_update
    assert spec.runs_old_log_prob_pass == bool(needed)
    assert not (spec.runs_old_log_prob_pass and algorithm.force_on_policy_ratio is True)
    assert config.actor_rollout_ref.rollout.calculate_log_probs or not (corrected or spec.tail_reads_sampler)

    again = apply_guards(OmegaConf.create(OmegaConf.to_yaml(guarded.asked)), inspector, launching=True)
    assert again.plan == guarded.plan and OmegaConf.to_container(again.config) == OmegaConf.to_container(config)


def test_check_needs_no_weights_gpus_or_ray(files, capsys):
    import ray

    overrides = ["algorithm=opd", f"{MODEL}.path={files['no_weights']}", f"{TEACHER}.model_path={files['no_weights']}"]
    overrides += [f"data.train_files={files['data']}", "data.max_prompt_length=32", "data.max_response_length=32"]
    assert main(["check", *overrides, "data.train_batch_size=8"]) == 0
    assert "fsdp2 on 8 GPUs; logit-free" in capsys.readouterr().out and not ray.is_initialized()
    assert main(["check", *overrides]) == 1
    assert "one batch is data.train_batch_size=128" in capsys.readouterr().err
    assert main(["check", "algorithm=opd", f"{LOSS}.top_k=3"]) == main(["check", "trainer.nnodes=1"]) == 1
    errors = capsys.readouterr().err
    assert "top_k" in errors and "No preset is selected" in errors


def test_a_script_that_calls_run_ppo_is_guarded_too(guard):
    import ray
    from verl.trainer.main_ppo import TaskRunnerV1, run_ppo

    config = guard().config
    config.distillation.distillation_loss.loss_mode = "kl"
    with pytest.raises(SystemExit, match="ignores the teacher"):
        run_ppo(config, TaskRunnerV1)
    assert not ray.is_initialized()
