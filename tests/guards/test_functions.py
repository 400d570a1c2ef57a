"""What the guards make of a user's functions, and of entries in verl's registries."""

import pytest

from tests.support.own_reference import four_slots
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import save_adapter
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL = "actor_rollout_ref.model"
DIVERGENCE = f"{LOSS}.loss_mode"
ADVANTAGE, WEIGHT, TOKEN_LOSS = (f"algorithm.token_{slot}.fn" for slot in ("advantage", "weight", "loss"))
LIBRARY = f"{MODEL}.external_lib=tests.support.own_registrations"
TWO_UPDATES = f"{ACTOR}.ppo_mini_batch_size=4"
BYPASS = "algorithm.rollout_correction.bypass_mode=true"


@pytest.fixture
def guard_function(guard, tmp_path):
    def run(key, source, *overrides):
        (tmp_path / "mine.py").write_text(f"import torch\nmine = lambda {source}\n")
        return guard(f"{key}={tmp_path}/mine.py:mine", *overrides)

    return run


# The key, the function, other overrides, and words of the refusal.
BAD_FUNCTIONS = [
    (WEIGHT, "teacher_entorpy: 1", "", "names teacher_entorpy, which is not a field. Did you mean teacher_entropy?"),
    (WEIGHT, "entropy, below=0.8: entropy", "", "put a `*` before it: def f(..., *, below=0.8)"),
    (WEIGHT, "*fields: fields[0]", "", "takes *fields"),
    (WEIGHT, "mask, *, below=1: mask", "+algorithm.token_weight.options.belw=2", "token_weight.options.below?"),
    (WEIGHT, "mask, *, below: mask", "", "Add +algorithm.token_weight.options.below=VALUE"),
    (WEIGHT, "*, mask: mask", "", "put it before the `*`"),
    (WEIGHT, "mask: mask.sum(-1, keepdim=True)", "", "returns the shape [5, 1], and must return"),
    (WEIGHT, "mask: mask.squeeze()", "", "On a made-up batch of one row"),
    (WEIGHT, "progress: progress", "", "returns a float"),
    (WEIGHT, "mask: 1 - mask", "", "mine.py, line 2"),
    (WEIGHT, "log_prob: log_prob.log()", "", "returns NaN or infinity"),
    (WEIGHT, "entropy, mask: entropy >= torch.quantile(entropy[mask], 0.8)", "", "x.nanquantile(0.8, dim=-1"),
    (WEIGHT, "entropy: entropy - entropy.mean(-1, keepdim=True)", "", "depends on the padding"),
    (WEIGHT, "mask, progress: mask if progress < 0.5 else maks", "", "at progress=0.5, "),
    (WEIGHT, "mask mask", "", "cannot be loaded (SyntaxError"),
    (WEIGHT, "mask: mask; raise SystemExit(2)", "", "cannot be loaded (SystemExit"),
    (WEIGHT, "teacher_entropy: teacher_entropy", f"{TEACHER}.placement=pool", f"Set {TEACHER}.placement=colocated"),
    (WEIGHT, "divergence: divergence", "algorithm=opd_pg", f"Set {LOSS}.loss_mode=reverse_kl"),
    (WEIGHT, "reward_advantage: reward_advantage", "", "Set algorithm=opd_grpo"),
    (WEIGHT, "advantage: advantage", "", "this run has neither"),
    (WEIGHT, "teacher_dist: teacher_dist[..., 0]", f"algorithm=dr_grpo {TEACHER}.model_path=null", "needs a teacher"),
    (TOKEN_LOSS, "log_prob: log_prob.detach()", "", "has no gradient"),
    (TOKEN_LOSS, "old_log_prob: old_log_prob", "", "Compute it from log_prob or student_dist"),
    (TOKEN_LOSS, "log_prob: log_prob.mean()", "", "returns the shape []"),
    (ADVANTAGE, "student, teacher: student", "", f"A divergence belongs in {DIVERGENCE}"),
    (
        ADVANTAGE,
        "teacher_log_prob: teacher_log_prob",
        "algorithm=opd_pg algorithm.teacher_advantage.clip=5",
        "takes its place",
    ),
    (DIVERGENCE, "student, teacher: student - teacher", "", "returns the shape [90, 9]"),
    (DIVERGENCE, "student, teacher: teacher.sum(-1)", "", "has no gradient"),
    (DIVERGENCE, "teacher, student: student.sum(-1)", "", "in that order"),
    (DIVERGENCE, "student, teacher, alpha: student.sum(-1)", "", "Put any options after a `*`"),
    (DIVERGENCE, "log_prob, teacher_log_prob: log_prob", "", f"belongs in {TOKEN_LOSS}"),
    (DIVERGENCE, "q, p: q.sum(-1)", f"+{LOSS}.options.alpha=1", "has no option alpha"),
]


@pytest.mark.parametrize(("key", "source", "overrides", "words"), BAD_FUNCTIONS)
def test_a_bad_function_is_refused_with_its_file_and_name(guard_function, key, source, overrides, words):
    with pytest.raises(Refused) as refused:
        guard_function(key, source, *overrides.split())
    (refusal,) = refused.value.refusals
    assert words in refusal and f"{key}=" in refusal and "mine.py:mine" in refusal


BAD_SETTINGS = {
    f"{WEIGHT}=no_such.py:f": "no_such.py:f cannot be loaded (FileNotFoundError",
    f"{WEIGHT}=no_such_module:f": "No module named 'no_such_module'",
    f"{WEIGHT}=tests/support/own_objectives.py:sure_techer": "the nearest is sure_teacher",
    f"{WEIGHT}=mine.py": "must be file.py:function, module:function or one of",
    f"{WEIGHT}=torch:exp": "has no signature",
    f"{ADVANTAGE}=exodp": f"Did you mean {ADVANTAGE}=exopd?",
    f"{DIVERGENCE}=skew_kl": f"Did you mean {DIVERGENCE}=skew_",
    f"{DIVERGENCE}=skew_forward_kl +{LOSS}.options.alpha=2": "alpha=2 must lie between 0 and 1",
    f"{DIVERGENCE}=jsd +{LOSS}.options.reverse_weight=2": "reverse_weight=2 must lie between 0 and 1",
    f"{DIVERGENCE}=k2 +{LOSS}.options.alpha=2": "takes none",
    "+algorithm.token_loss.options.beta=2": f"{TOKEN_LOSS}=null takes none",
    "+algorithm.token_weight.below=2": "an option is +algorithm.token_weight.options.below",
    "+algorithm.teacher_advantage.enable=true": "algorithm.teacher_advantage.enable is not a key",
    "algorithm.token_weight=mine.py:f": f"must be a group of keys. Set {WEIGHT}=",
    f"algorithm=opd_pg {ADVANTAGE}=rlsd": "needs task rewards",
    "algorithm=opd_grpo algorithm.adv_estimator=rloo": "algorithm.teacher_advantage.enabled=true",
    f"algorithm=dr_grpo algorithm.teacher_advantage.enabled=true {TEACHER}.model_path=null": "needs a teacher",
    f"{MODEL}.external_lib=no_such_module": "external_lib=no_such_module cannot be imported",
}


@pytest.mark.parametrize("overrides", BAD_SETTINGS)
def test_a_bad_setting_is_refused(guard, overrides):
    with pytest.raises(Refused) as refused:
        guard(*overrides.split())
    assert BAD_SETTINGS[overrides] in str(refused.value)


@pytest.mark.parametrize(
    ("key", "source", "overrides", "words"),
    [
        (WEIGHT, "ref_log_prob: ref_log_prob", "", f"loaded and run, for the field ref_log_prob of {WEIGHT}="),
        (WEIGHT, "ref_log_prob: ref_log_prob", f"{MODEL}.lora_rank=4", "with its adapter off, for the field ref_log"),
        (WEIGHT, "log_prob: log_prob", "", "neither loaded nor run"),
        (WEIGHT, "old_log_prob: old_log_prob", TWO_UPDATES, "2 updates per batch, and the field old_log_prob of"),
        (WEIGHT, "old_log_prob: old_log_prob", "", "skipped: with one update per batch"),
        (WEIGHT, "log_prob: log_prob", TWO_UPDATES, "skipped: a direct loss never reads it"),
        (WEIGHT, "teacher_entropy: teacher_entropy", "", "computes its entropy, for the field teacher_entropy of"),
        (WEIGHT, "entropy, mask: entropy", "", "mine.py:mine reads entropy, mask"),
        (WEIGHT, "log_prob: (log_prob + 2).log()", "", "warning    On a made-up batch"),
        (ADVANTAGE, "divergence: -divergence", "", "its expected gradient is 0"),
        (TOKEN_LOSS, "log_prob, progress: log_prob if progress > 0.5 else log_prob.detach()", "", "the token loss"),
        (DIVERGENCE, "q, p: q.topk(50).values.sum(-1)", f"{LOSS}.support=full", "mine on the whole vocabulary"),
    ],
)
def test_the_plan_says_what_a_function_costs_and_what_is_unwise(guard_function, key, source, overrides, words):
    assert words in guard_function(key, source, *overrides.split()).plan


SAID = {
    f"{LIBRARY} {DIVERGENCE}=own_sampled": "own_sampled from verl's registry",
    f"{LIBRARY} {DIVERGENCE}=own_topk algorithm=opd_pg": "own_topk from verl's registry, as an advantage",
    f"{LIBRARY} algorithm.adv_estimator=own_estimator": "on the own_estimator advantage + reverse_kl",
    f"{LIBRARY} algorithm=opd_pg {ACTOR}.policy_loss.loss_mode=own_policy_loss": "own_policy_loss policy loss",
    "algorithm=opd_grpo algorithm.adv_estimator=rloo algorithm.teacher_advantage.enabled=true": (
        "the rloo advantage plus the teacher term"
    ),
    "algorithm=dr_grpo algorithm.teacher_advantage.enabled=true": "the dr_grpo advantage plus the teacher term",
    f"algorithm=dr_grpo {TOKEN_LOSS}=sdar": "distillation.enabled=true: the field teacher_log_prob",
    f"algorithm=opd_grpo {ADVANTAGE}=rlsd": "policy loss on rlsd of the grpo advantage;",
    f"algorithm=opd_grpo {ADVANTAGE}=iw_opd": "The rewards are not trained on",
    f"{ACTOR}.policy_loss.loss_mode=gspo": f"warning    {ACTOR}.policy_loss.loss_mode=gspo is not used",
    f"{LOSS}.loss_mode=reverse_kl {LOSS}.reverse_weight=0.2": "reverse_weight=0.2 does not reach reverse_kl",
    "algorithm.token_loss.coef=0.1": "token_loss.coef is not used",
    f"algorithm=opd_pg {BYPASS} {TWO_UPDATES}": "and the teacher term needs the log-probs from before the update",
    f"algorithm=opd_pg {BYPASS}": "skipped: bypass_mode",
    f"algorithm=dr_grpo {BYPASS} {TWO_UPDATES}": "skipped: bypass_mode",
}


@pytest.mark.parametrize("overrides", SAID)
def test_the_plan_says(guard, overrides):
    assert SAID[overrides] in guard(*overrides.split()).plan


def test_four_good_functions_get_no_warning(guard):
    assert "warning" not in guard(*four_slots()).plan


def test_a_random_function_gets_no_warning(guard_function):
    assert "warning" not in guard_function(WEIGHT, "mask: torch.rand(mask.shape) < 0.5").plan


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_the_old_pass_runs_with_an_adapters_dropout(guard, tiny, tmp_path, rate):
    save_adapter(tmp_path, tiny.student, lora_dropout=0.1)
    config = guard("algorithm=opd_pg", f"{MODEL}.lora_adapter_path={tmp_path}", f"{MODEL}.lora.dropout={rate}").config
    assert spec_of(config).runs_old_log_prob_pass == bool(rate)
