"""What users' programs may rely on. Entries may be added here, and never changed."""

import inspect

from verl_opd import core, objectives, testing

SIGNATURES = {
    "divergence": "student_log_probs, teacher_log_probs, *, kind, tail='bucket', reverse_weight=0.5",
    "teacher_advantage": "teacher_log_probs, student_log_probs, mask, *, coef=1.0, discount=0.0, clip=None",
    "head_log_probs": "hidden, weight, ids, *, temperature=1.0, kernel='auto'",
}
OBJECTIVES = {
    **dict.fromkeys(["reverse_kl", "forward_kl", "total_variation"], "student, teacher"),
    **dict.fromkeys(["mixed_kl", "jsd"], "student, teacher, *, reverse_weight=0.5"),
    **dict.fromkeys(["skew_forward_kl", "skew_reverse_kl"], "student, teacher, *, alpha=0.1"),
    "adaptive_kl": "student, teacher, *, mu=0.5",
    "clipped_forward_kl": "student, teacher, *, tau=0.05",
    "exopd": "teacher_log_prob, old_log_prob, ref_log_prob, *, lam=1.25",
    "rlsd": "reward_advantage, teacher_log_prob, old_log_prob, *, lam=0.5, eps=0.2",
    "iw_opd": "teacher_log_prob, old_log_prob, *, gamma=0.5",
    "sdar": "teacher_log_prob, log_prob, *, beta=5.0",
}


def without_types(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_the_built_in_objectives():
    assert {name: without_types(getattr(objectives, name)) for name in OBJECTIVES} == OBJECTIVES


def test_the_functions_of_core():
    assert {name: without_types(getattr(core, name)) for name in core.__all__} == SIGNATURES


def test_the_check_of_an_objective():
    assert without_types(testing.check_objective) == (
        "function, slot, *, scope='row', options=None, teachers=('teacher_model',), columns=None, topk=64, "
        "vocab_size=1024, group_size=4, steps=1000"
    )
