"""Teachers with another tokenizer in the real actor worker, on two ranks of each engine, without Ray."""

import random
from dataclasses import dataclass

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.byte_models import texts
from tests.support.byte_reference import Comparison, Speaker
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, SUPPORT, TEACHER
from tests.support.tiny_models import save_prompts

MODEL, LAYOUT = "actor_rollout_ref.model", f"{ACTOR}.megatron"
TP, PP, CP = (
    f"model_engine=megatron {LAYOUT}.{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context")
)
BF16 = " ".join(f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref"))
TERM = "algorithm.teacher_advantage.enabled=true algorithm.teacher_advantage.discount=0.5"
PROMPTS, ROUTES = texts(6, seed=3), [1, 0, 2, 0, 2, 0]


def direct(answer):
    return answer.divergences()


def direct_and_term(answer):
    return answer.divergences() + answer.teacher_term_losses(0.5)


@dataclass
class Case:
    overrides: str
    per_token: object = direct
    teachers: str = "teacher"
    student: str = "student"


CASES = {
    "both losses": Case(TERM, direct_and_term),
    "with logits, at another temperature": Case(f"{LOSS}.logit_free=false actor_rollout_ref.rollout.temperature=0.5"),
    "renormalized": Case(f"{LOSS}.tail=renormalize", lambda answer: answer.divergences(tail="renormalize")),
    "an own divergence": Case(
        f"{LOSS}.loss_mode={SUPPORT}/own_objectives.py:squared_log_ratio",
        lambda answer: answer.divergences(lambda q, p: (q / p).log().square().sum() / 100),
    ),
    # The reference is still the student.
    "exopd": Case(
        "algorithm=opd_pg algorithm.token_advantage.fn=exopd", lambda answer: 1.25 * answer.teacher_term_losses()
    ),
    "sdar": Case(
        "algorithm.token_loss.fn=sdar",
        lambda answer: direct(answer) + (5 * answer.log_ratios()).sigmoid().detach() * answer.log_ratios(),
    ),
    "k2": Case(f"{LOSS}.loss_mode=k2 {LOSS}.loss_max_clamp=null", lambda answer: answer.log_ratios().square() / 2),
    "sentencepiece student": Case(TERM, direct_and_term, student="pieces"),
    "three tokenizers": Case("", teachers="teacher sibling pieces"),
}
ON_DEVICE = {"bf16": Case(f"{TERM} {BF16}", direct_and_term)}
MEGATRON = {
    "tp": Case(f"{TP} {TERM}", direct_and_term),
    "pp": Case(PP),
    "cp, three tokenizers": Case(CP, teachers="teacher sibling pieces"),
}
ALL = CASES | ON_DEVICE | MEGATRON


def answers_of(student):
    """Usual spellings, odd ones, control tokens, and a stop in every other one."""
    rng, tokenizer = random.Random(0), student.tokenizer
    usual = [tokenizer.encode(f"<start>{text}", add_special_tokens=False)[1:] for text in texts(6, seed=4, longest=5)]
    odd = {name: token for name, token in tokenizer.get_vocab().items() if name in ("<start>", "<note>", "<0x61>")}
    pool = [*(token for answer in usual for token in answer), *sorted(odd.values()) * 3]
    answers = [answer + rng.choices(pool, k=6 * (row % 3)) for row, answer in enumerate(usual)]
    return [answer + [tokenizer.eos_token_id] * (row % 2) for row, answer in enumerate(answers)]


def compared(case, folders):
    """The student, the rows, and for each that is compared by bytes the reference's view. The last row is masked."""
    student, teachers = Speaker(folders[case.student]), [Speaker(folders[name]) for name in case.teachers.split()]
    rows, views = [], []
    for text, answer, route in zip(PROMPTS, answers_of(student), ROUTES, strict=True):
        row, view = reference.Episode(student.prompt(text), answer, [1] * len(answer)), None
        if case.teachers.split()[route % len(teachers)] != "sibling":
            view = Comparison(student, teachers[route % len(teachers)], text, answer, more_stops=["<eos>"])
            row.mask, row.teacher_response = view.mask, view.retokenized
            row.teacher_prompt = teachers[route % len(teachers)].prompt(text)
        rows.append(row)
        views.append(view)
    rows[-1].mask = [0] * len(rows[-1].mask)
    return student.model, rows, views[:-1]


def compute_on_rank(names, folders, rows):
    results = {}
    for name in names:
        case, (first, *others) = ALL[name], ALL[name].teachers.split()
        if name in MEGATRON:
            from megatron.core import parallel_state

            parallel_state.destroy_model_parallel()
        added = [f"+distillation.teacher_models.{other}.model_path={folders[other]}" for other in others]
        overrides = (*case.overrides.split(), f"{TEACHER}.key=first", *added)
        config = from_first_rank(
            workers.guarded_config, folders[case.student], folders[first], folders["data"], *overrides
        )
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 64
        worker = workers.build_worker(config)
        results[name] = workers.take_step(worker, workers.share_of(worker, rows[name], ROUTES if others else None))
    return results


@pytest.fixture(scope="module")
def results(request, spellers, tmp_path_factory):
    data = save_prompts(tmp_path_factory.mktemp("data") / "data.parquet", texts(8, 0), data_source=["sibling"] * 8)
    found, folders = {}, spellers | {"data": data}
    for cases, warm, variables in (
        (CASES, "warm", None),
        (ON_DEVICE, "warm", environment.variables(megatron=False, bf16=True)),
        (MEGATRON, "warm_megatron", environment.variables(megatron=True)),
    ):
        if names := [name for name in selected_cases(request) if name in cases]:
            rows = {name: compared(cases[name], spellers)[1] for name in names}
            python, folder = request.getfixturevalue(warm), tmp_path_factory.mktemp("ranks")
            found |= on_two_ranks(python, compute_on_rank, folder, names, folders, rows, variables=variables)[0]
    return found


@pytest.mark.parametrize("name", ALL)
def test_every_gradient_matches_the_reference(results, spellers, name):
    case, (student, rows, views) = ALL[name], compared(ALL[name], spellers)
    values = [case.per_token(view) for view in views if view]
    for row in [row for row, view in zip(rows, views, strict=False) if not view]:
        ours, theirs = (
            reference.response_logits(model, row.prompt, row.response)
            for model in (student, Speaker(spellers["sibling"]).model.requires_grad_(False))
        )
        q, p = (reference.symbol_probs(logits, merged=(0, 2)) for logits in (ours, theirs))
        drawn = reference.at(reference.symbol_probs(ours), row.response)
        symbols = [0 if token == 2 else token for token in row.response]
        values.append(reference.divergence(q, p, tail="sampled", tokens=symbols, ratio=drawn / drawn.detach()))
    loss, gradients = torch.cat(values).mean(), results[name][1]
    loss.backward()
    if name in MEGATRON:
        gradients = workers.under_transformers_names(gradients, student)
    workers.assert_gradients(gradients, student, 0.3 if name == "bf16" else 3e-5)


def test_these_answers_have_every_kind_of_token(spellers):
    views = compared(CASES["both losses"], spellers)[2]
    bounds = [view.bounds for view in views]
    assert any(0 in view.mask for view in views) and all(
        any(each)
        for each in zip(
            *((any(its.is_inside), any(its.is_odd), its.least != its.likeliest, any(its.hidden)) for its in bounds),
            strict=True,
        )
    )
