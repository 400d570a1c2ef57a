"""What users' programs may rely on. Entries may be added here, and never changed."""

import inspect

from verl_opd import core

SIGNATURES = {
    "divergence": "student_log_probs, teacher_log_probs, *, kind, tail='bucket', reverse_weight=0.5",
    "teacher_advantage": "teacher_log_probs, student_log_probs, mask, *, coef=1.0, discount=0.0, clip=None",
    "head_log_probs": "hidden, weight, ids, *, temperature=1.0",
}


def test_the_functions_of_core():
    def without_types(function):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        return str(inspect.Signature(parameters))[1:-1]

    assert {name: without_types(getattr(core, name)) for name in core.__all__} == SIGNATURES
