"""Which tail `auto` takes, and where `sampled` is refused. test_resume.py has the tail of a resumed run."""

import re

import pytest

from tests.support.byte_models import texts
from tests.support.runs import ACTOR, LOSS, ROLLOUT, TEACHER
from tests.support.tiny_models import save_prompts
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

SAMPLED, TWO_EPOCHS = f"{LOSS}.tail=sampled", f"{ACTOR}.ppo_epochs=2"
ASYNC, WARM = "trainer.v1.trainer_mode=colocate_async", f"{ROLLOUT}.temperature=0.7"
RAW, NO_LOG_PROBS = f"{ROLLOUT}.logprobs_mode=raw_logprobs", f"{ROLLOUT}.calculate_log_probs=false"
FUNCTIONS = """
def by_entropy(entropy):
    return entropy

def by_token(log_prob):
    return log_prob.exp()

def squared(divergence):
    return divergence.square()
"""
VALID = [
    "",
    "data.train_batch_size=1",
    f"{LOSS}.loss_mode=mixed_kl",
    f"{LOSS}.loss_mode=jsd {LOSS}.reverse_weight=1",
    f"{LOSS}.support=student_topk",
    f"{TEACHER}.placement=pool",
    f"{WARM} {RAW}",
    f"{WARM} {ASYNC}",
    f"{TWO_EPOCHS} {RAW}",
    f"algorithm=opd_grpo {LOSS}.loss_mode=reverse_kl",
    "algorithm.token_weight.fn=<own>:by_entropy",
    "algorithm.token_loss.fn=sdar",
    f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
    "data.train_files=<given> distillation.off_policy.share=1 distillation.off_policy.steps=1",
    f"GPU {ROLLOUT}.val_kwargs.top_p=0.5",
]
# Each with the remedy that its refusal names.
NOT_VALID = {
    f"{ROLLOUT}.top_p=0.9": f"{ROLLOUT}.top_p=1",
    f"{ROLLOUT}.top_k=1": f"{ROLLOUT}.top_k=-1",
    f"{ROLLOUT}.temperature=0": f"{ROLLOUT}.temperature=1",
    f"{WARM} {TEACHER}.placement=pool": f"{ROLLOUT}.temperature=1",
    f"{WARM} {RAW} {TWO_EPOCHS}": f"{ROLLOUT}.logprobs_mode=processed_logprobs",
    f"GPU +{ROLLOUT}.engine_kwargs.vllm.logits_processors=[mine]": (
        f"{ROLLOUT}.engine_kwargs.vllm.logits_processors=null"
    ),
    f"GPU {ROLLOUT}.name=sglang +{ROLLOUT}.engine_kwargs.sglang.preferred_sampling_params.min_p=0.1": (
        f"{ROLLOUT}.engine_kwargs.sglang.preferred_sampling_params=null"
    ),
    f"{LOSS}.loss_mode=forward_kl": f"{LOSS}.loss_mode=reverse_kl",
    f"{LOSS}.loss_mode=jsd": f"{LOSS}.loss_mode=reverse_kl",
    f"{LOSS}.loss_mode=mixed_kl {LOSS}.reverse_weight=0": f"{LOSS}.loss_mode=reverse_kl",
    f"{LOSS}.loss_mode=skew_reverse_kl": f"{LOSS}.loss_mode=reverse_kl",
    f"{LOSS}.loss_max_clamp=5": f"{LOSS}.loss_max_clamp=null",
    "algorithm.token_loss.fn=<own>:squared": "algorithm.token_loss.fn to a function that does not read divergence",
    "algorithm.token_weight.fn=<own>:by_token": "algorithm.token_weight.fn to a function that does not read log_prob",
    "data.train_files=<given> distillation.off_policy.share=1": "distillation.off_policy.share=0.5",
    "<bytes>": f"{TEACHER}.model_path to a teacher that is compared by ids",
}
NO_TAIL = {
    f"{LOSS}.support=full": f"{LOSS}.support=teacher_topk",
    f"{LOSS}.loss_mode=k2": f"{LOSS}.loss_mode=reverse_kl",
    "algorithm=opd_pg": f"{LOSS}.loss_mode=reverse_kl",
}


@pytest.fixture(scope="module")
def places(tiny, spellers, tmp_path_factory):
    root = tmp_path_factory.mktemp("tail")
    (root / "own.py").write_text(FUNCTIONS)
    spelt = save_prompts(root / "spelt.parquet", texts(8, seed=0), data_source=["a", "b"] * 4)
    pair = f"actor_rollout_ref.model.path={spellers['student']} {TEACHER}.model_path={spellers['teacher']}"
    return {
        "own": root / "own.py",
        "given": save_prompts(root / "given.parquet", tiny.prompts, response=["w1 w2"] * 8),
        "looped": save_prompts(root / "looped.parquet", tiny.prompts, agent_name=["tool_agent", "mine"] * 4),
        "bytes": f"{pair} data.train_files={spelt} data.max_prompt_length=64",
        "sibling": spellers["sibling"],
    }


@pytest.fixture
def launch(guard, places):
    def guarded(*overrides):
        typed = re.sub(r"<(\w+)>", lambda name: str(places[name[1]]), " ".join(overrides)).split()
        typed.append("data.filter_overlong_prompts=false")  # which takes much of the guards' time
        hardware = None if "GPU" in typed else "cpu"
        run = guard(*(each for each in typed if each != "GPU"), hardware=hardware, launching=False)
        run.spec, run.lines = spec_of(run.config), re.findall(r"^  tail +(.*)", run.plan, re.MULTILINE)
        return run

    return guarded


def refusal(launch, *overrides):
    with pytest.raises(Refused) as refused:
        launch(*overrides)
    (text,) = refused.value.refusals
    return text


@pytest.mark.parametrize("overrides", VALID)
def test_auto_takes_the_sampled_tail_wherever_it_is_valid(launch, overrides):
    run = launch(overrides)
    assert run.spec.objective.has_sampled_tail and run.config.distillation.distillation_loss.tail == "auto"
    assert "with the sampled tail" in run.plan and run.lines[0].startswith("sampled: answers are sampled from")


@pytest.mark.parametrize("overrides", NOT_VALID)
def test_elsewhere_auto_takes_the_bucket_for_the_reason_that_sampled_is_refused(launch, overrides):
    run, text = launch(overrides), refusal(launch, overrides, SAMPLED)
    assert run.spec.objective.divergence.tail == "bucket" and "with a tail bucket" in run.plan
    cause = run.lines[0].removeprefix("bucket: ")
    assert text == f"{SAMPLED} is not valid: {cause}. Set {NOT_VALID[overrides]}, or {LOSS}.tail=auto."


@pytest.mark.parametrize("overrides", NO_TAIL)
def test_a_loss_with_no_tail_has_no_such_line_and_refuses_the_sampled_one(launch, overrides):
    assert not launch(overrides).lines and not launch(overrides, f"{LOSS}.tail=bucket").lines
    assert f"Set {NO_TAIL[overrides]}, or" in refusal(launch, overrides, SAMPLED)


@pytest.mark.parametrize(
    "loop",
    [
        f"{ROLLOUT}.agent.agent_loop_config_path=<own>",
        f"{ROLLOUT}.agent.default_agent_loop=mine",
        "data.train_files=<looped>",
    ],
)
def test_with_a_users_agent_loop_the_sampled_tail_must_be_asked_for(launch, loop):
    assert launch(loop).lines[0].startswith("bucket: your agent loop") and SAMPLED in launch(loop).lines[0]
    assert launch(loop, SAMPLED).spec.objective.has_sampled_tail


def test_a_users_loop_is_warned_not_to_cut_where_the_sampler_would_report_the_cut(launch):
    overrides = f"GPU {ROLLOUT}.agent.agent_loop_config_path=<own> {WARM} {SAMPLED}"
    assert "Your agent loop must not set top_p" in launch(overrides, TWO_EPOCHS).plan


def test_beside_a_teacher_by_ids_only_the_teacher_by_bytes_keeps_the_bucket(launch):
    mixed = f"<bytes> {TEACHER}.key=a +distillation.teacher_models.b.model_path=<sibling>"
    (line,) = launch(mixed).lines
    assert line.startswith("sampled: ") and "the rows of teacher_model, compared by bytes, keep the bucket" in line
    assert "is compared by bytes" in refusal(launch, mixed, SAMPLED)


def test_a_teacher_whose_ids_alone_differ_has_the_sampled_tail(launch, spellers):
    models = f"actor_rollout_ref.model.path={spellers['plain_student']} {TEACHER}.model_path={spellers['renumbered']}"
    run = launch("<bytes>", models)
    assert run.spec.byte_teachers and run.spec.objective.has_sampled_tail and "keep the bucket" not in run.plan


@pytest.mark.parametrize(
    "stale",
    [
        TWO_EPOCHS,
        f"{ACTOR}.ppo_mini_batch_size=4",
        f"{ASYNC} algorithm.rollout_correction.rollout_is=null",
        "+actor_rollout_ref.model.override_config.attention_dropout=0.1",
    ],
)
def test_stale_answers_get_the_samplers_log_probs_and_no_old_pass(launch, stale):
    run = launch(NO_LOG_PROBS, stale)
    assert run.config.actor_rollout_ref.rollout.calculate_log_probs and not run.spec.runs_old_log_prob_pass
    for other in (launch(NO_LOG_PROBS), launch(NO_LOG_PROBS, stale, f"{LOSS}.tail=bucket")):
        assert not other.config.actor_rollout_ref.rollout.calculate_log_probs


def test_a_quantized_samplers_answers_are_corrected_like_stale_ones(guard):
    run = guard(f"{ROLLOUT}.quantization=fp8", hardware=None, launching=False)
    assert spec_of(run.config).tail_reads_sampler


def test_a_stored_config_is_decided_anew(launch, inspector):
    config = launch("").asked
    for top_p, tail in ((0.9, "bucket"), (1, "sampled")):
        config.actor_rollout_ref.rollout.top_p = top_p
        assert spec_of(apply_guards(config, inspector, launching=False).config).objective.divergence.tail == tail


def test_validation_alone_has_no_tail_to_refuse(launch):
    assert not launch(SAMPLED, f"{ROLLOUT}.top_k=1 trainer.val_only=true data.val_files={{data}}").lines
