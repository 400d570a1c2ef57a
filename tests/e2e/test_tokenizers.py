"""Teachers with another tokenizer, through the real main_ppo."""

import pytest
import torch

from tests.support import reference
from tests.support.byte_models import texts
from tests.support.byte_reference import Comparison, Speaker
from tests.support.runs import ACTOR, ENDLESS, LOSS, RESPONSE_LENGTH, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import save_prompts
from verl_opd.report import write_report

pytestmark = pytest.mark.e2e
MODEL = "actor_rollout_ref.model"
PROMPTS, ANSWERS = texts(8, seed=5), texts(8, seed=6)
TERM = ("algorithm.teacher_advantage.enabled=true", "algorithm.teacher_advantage.discount=0.5")
ROUTES = ["near", "far", "pooled", "pieces", "near", "far", "pooled", "lacks_d"]
MEGATRON = ("model_engine=megatron", f"{ACTOR}.megatron.tensor_model_parallel_size=2", "trainer.save_freq=-1")
METRICS = ("actor/loss", "actor/grad_norm")


@pytest.fixture(scope="module")
def launch(start, spellers, tmp_path_factory):
    data = save_prompts(tmp_path_factory.mktemp("data") / "data.parquet", PROMPTS, data_source=ROUTES, response=ANSWERS)

    def run(*overrides, **options):
        models = (f"{MODEL}.path={spellers['student']}", f"{TEACHER}.model_path={spellers['digits']}")
        files = (f"data.train_files={data}", f"data.val_files={data}")
        return start("algorithm=opd", *models, *files, *overrides, **options)

    return run


def first_step(run):
    return [run.curve(metric)[0] for metric in METRICS]


def views_of(run, student, teacher_of_prompt):
    """By prompt, the reference's view of each answer of the first step."""
    views = {text: [] for text in PROMPTS}
    for episode in run.first_episodes:
        (text,) = [text for text in PROMPTS if student.prompt(text) == episode.prompt]
        views[text].append(Comparison(student, teacher_of_prompt(text), text, episode.response))
        assert views[text][-1].mask == episode.mask
    return views


@pytest.fixture(scope="module")
def mixed(launch, spellers):
    with serve_model(spellers["digits"]) as server:
        run = launch(
            *(*TERM, f"{ROLLOUT}.n=2", "algorithm.force_on_policy_ratio=false", "trainer.test_freq=1"),
            *(
                f"{TEACHER}.key=near",
                "distillation.teacher_requests.max_failed_share=0.2",
                "data.max_response_length=16",
            ),
            *added_teacher("far", model_path=spellers["digits"], url=server.url),
            *added_teacher("pooled", model_path=spellers["digits"], placement="pool"),
            *added_teacher("pieces", model_path=spellers["pieces"]),
            *added_teacher("lacks_d", model_path=spellers["lacks_d"]),
        ).wait()
    student, teachers = (
        Speaker(spellers["student"]),
        {name: Speaker(spellers.get(name, spellers["digits"])) for name in ROUTES},
    )
    return run, student, views_of(run, student, lambda text: teachers[ROUTES[PROMPTS.index(text)]])


def test_a_step_with_every_placement_and_three_tokenizers_matches_the_reference(mixed):
    run, student, views = mixed
    for name in ROUTES[:4]:
        its = [
            view.divergences()
            for text, route in zip(PROMPTS, ROUTES, strict=True)
            if route == name
            for view in views[text]
        ]
        logged = run.curve(f"teacher/{name.replace('near', 'teacher_model')}/topk_reverse_kl")
        assert logged == pytest.approx([torch.cat(its).mean().item()], rel=1e-5), name
    losses = [view.divergences() + view.teacher_term_losses(0.5) for some in views.values() for view in some]
    assert first_step(run) == pytest.approx(
        reference.loss_and_gradient_norm(torch.cat(losses).mean(), student.model), rel=1e-4
    )


def test_the_metrics_of_alignment(mixed):
    run, _, by_prompt = mixed
    views, metrics = [view for some in by_prompt.values() for view in some], run.steps[1].metrics
    tokens, live = 16 * metrics["response_length/mean"], sum(len(view.tokens) for view in views)
    floors = [
        [floor / view.bounds.likeliest[t] for floor, _, _ in view.bounds.cells(t, 8).values()]
        for view in views
        for t in range(len(view.tokens))
    ]
    expected = {
        "alignment/one_to_one_share": sum(view.one_to_one for view in views) / tokens,
        "alignment/inside_share": sum(sum(view.bounds.is_inside) for view in views) / tokens,
        "alignment/masked_share": 1 - live / tokens,
        "alignment/named_mass": sum(sum(each[:-1]) for each in floors) / live,
        "alignment/uncertain_mass": sum(1 - sum(each) for each in floors) / live,
        "actor/distillation/sampled_reverse_kl": -sum(view.log_ratios().sum().item() for view in views) / live,
        "training/teacher_failures": 16 - len(views),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4) and all(expected.values())
    assert metrics["teacher/lacks_d/masked_share"] > 0.5 > metrics["teacher/far/masked_share"]
    assert any(0 in view.mask for view in views) and metrics["val-aux/teacher_kl"] > 0


def test_the_report_shades_each_token_by_its_target(mixed):
    run, student, by_prompt = mixed
    samples = run.steps[1].samples_by_prompt("train")
    for prompt, sample in samples.items():
        (text,) = [text for text in PROMPTS if student.tokenizer.decode(student.prompt(text), True) == prompt]
        shades = [(-view.log_ratios()).tolist() for view in by_prompt[text]]
        assert pytest.approx([value for value in sample.disagreement if value is not None], abs=1e-3) in shades
    assert samples and 'class="against' in write_report([run.folder]).read_text()


@pytest.mark.slow
def test_given_and_sampled_answers_on_megatron_with_a_url_teacher_match_the_reference(launch, spellers):
    with serve_model(spellers["digits"], kind="sglang") as server:
        overrides = (*TERM, *MEGATRON, "trainer.n_gpus_per_node=2", "distillation.off_policy.share=0.5")
        run = launch(*overrides, f"{TEACHER}.url={server.url}", simulate=[]).wait()
    student, teacher = Speaker(spellers["student"]), Speaker(spellers["digits"])
    responses = {tuple(row.prompt): row.response for row in run.first_episodes}
    views, losses, given = views_of(run, student, lambda _: teacher), [], 0
    for text, answer in zip(PROMPTS, ANSWERS, strict=True):
        (view,), tokens = views[text], [*student.tokenizer.encode(answer), student.tokenizer.eos_token_id]
        given += (is_given := responses[tuple(student.prompt(text))] == tokens[:RESPONSE_LENGTH])
        losses.append(view.divergences() + (0 if is_given else view.teacher_term_losses(0.5)))
    assert 0 < given < 8 and run.curve("off_policy/share") == [given / 8]
    right = reference.loss_and_gradient_norm(torch.cat(losses).mean(), student.model)
    assert first_step(run) == pytest.approx(right, rel=1e-4)


@pytest.mark.slow
def test_exopd_with_lora_stale_rollouts_and_rows_without_a_teacher_until_the_server_crashes(launch):
    reward = (
        f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
        "reward.custom_reward_function.name=letters",
    )
    run = launch(
        *("algorithm=opd_grpo", f"{ROLLOUT}.n=3", *reward, f"{LOSS}.loss_mode=jsd", f"{MODEL}.lora_rank=4"),
        *("trainer.v1.trainer_mode=colocate_async", *ENDLESS, f"{MODEL}.lora.merge=true"),
        "algorithm.token_advantage.fn=exopd",
        "distillation.teacher_requests.max_failed_share=0.2",
        f"{TEACHER}.prompt_fn={SUPPORT}/own_prompts.py:only_short_questions",
    )
    run.after_step(3).assert_a_crash_loses_no_step("TransformersServer")
    assert sum(run.curve("training/samples_without_teacher")) > 0
    assert len(run.curve("actor/distillation/token_advantage")) == len(run.steps)
    assert run.curve("training/gradient_steps")[:3] == [1, 2, 3] and min(run.curve("actor/grad_norm")) > 0
    assert all(0 < share < 1 for share in run.curve("alignment/one_to_one_share"))
