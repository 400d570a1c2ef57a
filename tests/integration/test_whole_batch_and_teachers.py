"""Fields of rows, functions of the whole batch and several teachers on a row, in the real worker on two ranks."""

import random
from functools import partial

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import plain_methods as plain
from tests.support import reference, workers
from tests.support.byte_models import texts
from tests.support.byte_reference import Speaker
from tests.support.own_reference import FILE
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, REWARD, ROLLOUT, TEACHER, added_teacher
from tests.support.tiny_models import load_model, save_gentle_model, save_prompts
from tests.support.whole_steps import Answer, three_groups, whole_step

MODEL = "actor_rollout_ref.model"
STEP, PROGRESS, SHARES = 3, 0.25, {"a": 0.7, "b": 1.5}
BOTH = (f"{TEACHER}.key='*'", f"{TEACHER}.weight=0.7", *added_teacher("b", key="'*'", weight=1.5, model_path="<b>"))
SECOND, BUCKET = "+distillation.teacher_models.b", f"{LOSS}.tail=bucket"
BY_THE_BATCH = (*BOTH, f"algorithm.token_weight.fn={FILE}:by_the_batch", "algorithm.token_weight.scope=batch")
MEDIAN = (*BY_THE_BATCH, f"algorithm.token_weight.fn={FILE}:above_the_median")
BASE = (f"{TEACHER}.key='*'", *added_teacher("base", key="'*'", weight=0, model_path="<b>"))
by_the_batch = partial(plain.by_the_batch, shares=SHARES, step=STEP)


def of_each(loss):
    return lambda views: [loss(view) for view in views]


def by_its_row(views):
    def weight(view):
        failed, answer = 3 - len(plain.group_of(view, views)), view.answer
        return plain.pass_rate(view, views) + failed + (answer.difficulty <= 1) + 2 * answer.truncated + STEP

    return [weight(view) * view.divergence() for view in views]


def second_opinion(view):
    top = view.p["b"].topk(8).indices
    q, p = (
        torch.cat([x.gather(-1, top), 1 - x.gather(-1, top).sum(-1, keepdim=True)], -1) for x in (view.q, view.p["b"])
    )
    own, others = (plain.entropy_of(view.p[name]) for name in "ab")
    mean = (0.7 * own + 1.5 * others) / 2.2
    return plain.summed(view, SHARES) + ((q - p) ** 2).sum(-1) + view.divergence("b") * others + mean * view.log_q


def in_slot(slot, name, function=None, scope="batch"):
    preset = "opd_pg" if slot == "advantage" else "opd"
    named = f"algorithm.token_{slot}.fn=<root>/{name}.py:{function or name}"
    return f"algorithm={preset}", named, f"algorithm.token_{slot}.scope={scope}"


# The overrides, and the losses that they should give.
ON_FSDP = {
    "by the batch": (BY_THE_BATCH, by_the_batch),
    "shuffled, in micro-batches of one row": (
        (*BY_THE_BATCH, f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"),
        by_the_batch,
    ),
    "after the old pass": (BY_THE_BATCH, by_the_batch),
    "the median divergence": (MEDIAN, partial(plain.above_the_median, shares=SHARES)),
    "fields of rows": ((f"algorithm.token_weight.fn={FILE}:by_its_row",), by_its_row),
    "the sampled tail": (BOTH, of_each(partial(plain.summed, shares=SHARES, tail="sampled"))),
    "a divergence of its own, with logits": (
        (*BOTH, f"{SECOND}.loss_mode=jsd", f"{SECOND}.options.reverse_weight=0.2", f"{LOSS}.logit_free=false"),
        of_each(lambda view: 0.7 * view.divergence(tail="sampled") + 1.5 * view.divergence("b", "jsd", weight=0.2)),
    ),
    "the whole vocabulary": (
        (*BY_THE_BATCH, f"{LOSS}.support=full"),
        partial(by_the_batch, support="full"),
    ),
    "each teacher term is clipped": (
        (*BOTH, "algorithm=opd_pg", "algorithm.teacher_advantage.clip=1"),
        of_each(lambda view: view.policy_loss(0.7 * view.gap().clamp(-1, 1) + 1.5 * view.gap("b").clamp(-1, 1))),
    ),
    "each of verl's estimates is clamped": (
        (*BOTH, f"{LOSS}.loss_mode=k2", f"{LOSS}.loss_max_clamp=2"),
        of_each(lambda view: sum(w * ((view.log_q - view.log_p[n]) ** 2 / 2).clamp(max=2) for n, w in SHARES.items())),
    ),
    "one for some rows": (
        (*BOTH, f"{TEACHER}.key=b", BUCKET),
        of_each(lambda view: plain.summed(view, SHARES if view.answer.source == "b" else {"b": 1.5})),
    ),
    "routed, with their own divergences": (
        (*BOTH, f"{TEACHER}.key=a", f"+{SECOND}.key=b", f"{SECOND}.loss_mode=forward_kl", BUCKET),
        of_each(
            lambda view: (
                0.7 * view.divergence() if view.answer.source == "a" else 1.5 * view.divergence("b", "forward_kl")
            )
        ),
    ),
    "fields with a suffix": ((*BOTH, f"algorithm.token_loss.fn={FILE}:second_opinion"), of_each(second_opinion)),
}
PUBLISHED = {
    "paced": in_slot("weight", "paced"),
    "wrong_only": in_slot("weight", "wrong_only", scope="row"),
    "scope": in_slot("advantage", "scope"),
    "reopold": in_slot("advantage", "reopold"),
    "veto": (f"{LOSS}.loss_mode=<root>/veto.py:veto", f"{LOSS}.support=full"),
    "g_opd": (*in_slot("advantage", "g_opd", "strong_to_weak", "row"), *BASE),
}
ON_FSDP |= {name: (each, partial(getattr(plain, name), progress=PROGRESS)) for name, each in PUBLISHED.items()}
ON_FSDP["reopold, refining"] = (
    (*PUBLISHED["reopold"], "+algorithm.token_advantage.options.switch=0.1"),
    partial(plain.reopold, progress=1),
)
ON_MEGATRON = {
    kind: (*BY_THE_BATCH, "model_engine=megatron", f"{ACTOR}.megatron.{kind}_parallel_size=2")
    for kind in ("tensor_model", "context", "pipeline_model")
}


def compute_on_rank(cases, files, answers):
    from verl_opd.training.host import UpdateInfo

    results = {}
    for name, overrides in cases.items():
        if name in ON_MEGATRON:
            from megatron.core import parallel_state

            parallel_state.destroy_model_parallel()
        for placeholder, path in files.items():
            overrides = [each.replace(f"<{placeholder}>", str(path)) for each in overrides]
        models = files["student"], files["a"], files["data"]
        config = from_first_rank(workers.guarded_config, *models, *REWARD, f"{ROLLOUT}.n=3", *overrides)
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 40
        rows = random.Random(0).sample(answers, len(answers)) if name.startswith("shuffled") else answers
        update, worker = UpdateInfo(progress=PROGRESS, step=STEP), workers.build_worker(config)
        results[name] = whole_step(worker, config, rows, update, with_old_pass=name == "after the old pass")
    return results


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("methods")
    for name, source in plain.published_files().items():
        (root / f"{name}.py").write_text(source)
    columns = {"difficulty": [0.5, 2.0] * 4, "is_hard": [False, True] * 4, "data_source": ["a", "b"] * 4}
    data = save_prompts(root / "data.parquet", tiny.prompts, **columns)
    return {"student": tiny.student, "a": tiny.teacher, "b": tiny.tied_student, "data": data, "root": root}


@pytest.fixture(scope="module")
def on_fsdp(warm, files, tmp_path_factory, request):
    cases = {name: ON_FSDP[name][0] for name in selected_cases(request) if name in ON_FSDP}
    return on_two_ranks(warm, compute_on_rank, tmp_path_factory.mktemp("fsdp"), cases, files, three_groups())[0]


@pytest.fixture(scope="module")
def on_megatron(warm_megatron, files, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("megatron"), environment.variables(megatron=True)
    return on_two_ranks(warm_megatron, compute_on_rank, folder, ON_MEGATRON, files, three_groups(), variables=variables)


def plainly(files, losses):
    """The student with its gradient, and the views."""
    student, second = load_model(files["student"]), load_model(files["b"])
    views = plain.views_of(three_groups(), student, {"a": load_model(files["a"]), "b": second, "base": second})
    plain.token_mean(losses(views)).backward()
    return student, views


@pytest.mark.parametrize("name", ON_FSDP)
def test_the_gradient_is_that_of_a_plain_loop(on_fsdp, files, name):
    workers.assert_gradients(on_fsdp[name].gradients, plainly(files, ON_FSDP[name][1])[0], 3e-5)


@pytest.mark.parametrize("kind", ON_MEGATRON)
def test_two_teachers_and_a_weight_of_the_whole_batch_on_megatron(on_megatron, files, kind):
    student, views = plainly(files, by_the_batch)
    result = on_megatron[0][kind]
    workers.assert_gradients(workers.under_transformers_names(result.gradients, student), student, 3e-5)
    assert_metrics(result.metrics, views)


def assert_metrics(metrics, views):
    right = plain.weights_by_the_batch(views, SHARES, STEP, {})[1]
    for name, logged in (("a", "teacher/teacher_model"), ("b", "teacher/b")):
        right[f"{logged}/topk_reverse_kl"] = plain.token_mean(view.divergence(name) for view in views).item()
        right[f"{logged}/sampled_reverse_kl"] = -plain.token_mean(view.gap(name) for view in views).item()
        right[f"{logged}/token_share"], right[f"{logged}/loss"] = 1, right[f"{logged}/topk_reverse_kl"]
    assert metrics == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize("name", ["by the batch"])
def test_the_loss_is_the_weighted_sum_and_each_teacher_has_its_metrics(on_fsdp, files, name):
    _, views = plainly(files, by_the_batch)
    assert_metrics(on_fsdp[name].metrics, views)
    assert on_fsdp[name].loss == pytest.approx(plain.token_mean(plain.summed(view, SHARES) for view in views).item())


@pytest.mark.parametrize(
    ("name", "passes"), [("by the batch", 1), ("after the old pass", 1), ("paced", 0), ("g_opd", 0), ("scope", 1)]
)
def test_the_student_reads_the_batch_beforehand_only_for_its_own_fields(on_fsdp, name, passes):
    assert on_fsdp[name].passes == passes


@pytest.mark.parametrize("name", ["fields of rows"])
def test_a_name_that_only_some_micro_batches_log_arrives(on_fsdp, name):
    assert 0 < on_fsdp[name].metrics["objective/failed"] <= 2


def test_a_self_teacher_beside_another_with_lora_and_in_bf16_on_the_second_device(warm, files, tmp_path):
    gentle = {name: save_gentle_model(tmp_path / name, seed) for name, seed in (("student", 1), ("a", 3))}
    files = files | gentle | {"b": gentle["student"]}
    bf16 = [f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")]
    cases = {"bf16": (*BY_THE_BATCH, *bf16, f"{MODEL}.lora_rank=4", f"{SECOND}.placement=self")}
    variables = environment.variables(megatron=False, bf16=True)
    (result, _) = on_two_ranks(warm, compute_on_rank, tmp_path, cases, files, three_groups(), variables=variables)
    workers.assert_new_adapters_gradients(result["bf16"].gradients, plainly(files, by_the_batch)[0], 0.1)


def test_with_other_tokenizers_the_gradient_is_the_weighted_sum_of_single_runs(warm, spellers, tmp_path):
    """Also of the teacher term, after the old pass. `pieces` and `digits` both have every token of these answers."""
    student, prompts = Speaker(spellers["student"]), texts(8, seed=5)
    responses = [[*student.tokenizer.encode(text)[:9], student.tokenizer.eos_token_id] for text in texts(4, seed=6)]
    answers = [
        Answer(reference.Episode(student.prompt(text), response), f"prompt{row}", text=text)
        for row, (text, response) in enumerate(zip(prompts, responses, strict=False))
    ]
    files = {
        "student": spellers["student"],
        "a": spellers["sibling"],
        "data": save_prompts(tmp_path / "d.parquet", prompts),
    }
    shares, common = (
        {"sibling": 0.7, "digits": 1.5, "pieces": 0.4},
        (BUCKET, "algorithm.teacher_advantage.enabled=true"),
    )
    cases = {name: (*common, f"{TEACHER}.model_path={spellers[name]}") for name in shares}
    cases["after the old pass"] = (*common, f"{TEACHER}.key='*'", f"{TEACHER}.weight=0.7")
    for name in ("digits", "pieces"):
        cases["after the old pass"] += added_teacher(name, key="'*'", weight=shares[name], model_path=spellers[name])
    results, _ = on_two_ranks(warm, compute_on_rank, tmp_path, cases, files, answers)
    together = results["after the old pass"]
    assert together.loss == pytest.approx(sum(share * results[name].loss for name, share in shares.items()), rel=1e-5)
    for key, gradient in together.gradients.items():
        right = sum(share * results[name].gradients[key] for name, share in shares.items())
        assert (gradient - right).norm() <= 1e-4 * right.norm(), key
