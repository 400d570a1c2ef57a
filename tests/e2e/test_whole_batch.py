"""A weight of the whole batch, with three teachers on each row, through main_ppo on two ranks."""

import shutil

import pytest

from tests.support import reference, whole_runs
from tests.support.own_reference import FILE
from tests.support.runs import ACTOR, RESPONSE_LENGTH, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, prompt_ids, save_prompts
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e
PROMPTS, SHARES = make_prompts(16, seed=7), {"a": 0.7, "b": 1.5}
DIFFICULTIES = {text: 1 + row % 3 for row, text in enumerate(PROMPTS)}
UNREWARDED, UNSCORED = 1, 4


@pytest.fixture(scope="module")
def run(train, tiny, tmp_path_factory):
    """In step 1, one answer's reward fails, and the second teacher fails on all three answers to another prompt."""
    folder, refused = tmp_path_factory.mktemp("launch"), prompt_ids(PROMPTS[UNSCORED])
    shutil.copy(FILE, folder / "mine.py")
    extra = [{"fault": "none" * (row == UNREWARDED), "once": "reward"} for row in range(16)]
    data = save_prompts(folder / "data.parquet", PROMPTS, difficulty=list(DIFFICULTIES.values()), extra_info=extra)
    with serve_model(
        tiny.tied_student, misbehave=lambda ids, _: "400" if ids[: len(refused)] == refused else None
    ) as b:
        return train(
            *("algorithm=opd", f"data.train_files={data}", "trainer.n_gpus_per_node=2", f"{ROLLOUT}.n=3"),
            *("algorithm.token_weight.fn=mine.py:by_the_batch", "algorithm.token_weight.scope=batch"),
            *(f"{TEACHER}.key=*", f"{TEACHER}.weight=0.7"),
            *added_teacher("b", key="*", weight=1.5, model_path=tiny.tied_student, url=b.url),
            *added_teacher(
                "c", key="*", weight=0, placement="self", prompt_fn=f"{SUPPORT}/own_prompts.py:only_when_poor"
            ),
            *(
                f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
                "reward.custom_reward_function.name=fickle",
            ),
            *("distillation.teacher_requests.max_failed_share=0.3", "trainer.total_training_steps=2"),
            *(f"data.val_files={tiny.data}", "trainer.test_freq=2"),
            *(f"{ACTOR}.optim.lr=1e-3", *whole_runs.KEEPING),
            folder=folder,
            env=whole_runs.SPYING,
        )


@pytest.fixture(scope="module")
def recomputed(run, tiny):
    teachers = {"a": load_model(tiny.teacher), "b": load_model(tiny.tied_student)}
    return list(whole_runs.steps_by_the_batch(run, tiny.student, teachers, SHARES, DIFFICULTIES))


def test_each_step_matches_a_plain_recomputation(run, recomputed):
    for step, right, _ in recomputed:
        assert {name: run.steps[step].metrics[name] for name in right} == pytest.approx(right, rel=1e-4)


def test_validation_gives_the_weighted_mean_of_the_teachers_kl(run, tiny):
    student = whole_runs.student_before(run, 3, tiny.student)
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
    a, b = (
        reference.token_losses(student, load_model(each), episodes).mean().item()
        for each in (tiny.teacher, tiny.tied_student)
    )
    assert run.curve("val-aux/teacher_kl") == pytest.approx([(0.7 * a + 1.5 * b) / 2.2], rel=1e-4)


def test_a_row_is_left_out_if_its_reward_or_any_of_its_teachers_fails(run, recomputed):
    assert [len(views) for _, _, views in recomputed] == [20, 24]
    assert run.curve("training/teacher_failures") == [3, 0] and run.curve("training/reward_failures") == [1, 0]


def test_a_prompt_fn_reads_its_own_answer_and_the_others_teach_where_it_declines(run, recomputed):
    for step, _, views in recomputed:
        poor = sum(len(view.tokens) for view in views if view.answer.reward < 0.5) / sum(len(v.tokens) for v in views)
        assert 0 < poor < 1 and run.steps[step].metrics["teacher/c/token_share"] == pytest.approx(poor)
    assert not any(run.curve("training/samples_without_teacher"))


def test_the_run_folder_has_the_code_and_the_report_draws_what_it_logs(run):
    (launch,) = RunFolder(run.folder).launches()
    copies = {entry["key"]: run.folder / entry["copy"] for entry in launch.config["verl_opd"]["code"]}
    assert copies["algorithm.token_weight.fn"].read_bytes() == FILE.read_bytes()
    assert {copy.name for copy in copies.values()} == {"mine.py", "own_prompts.py", "run_extras.py", "engine_spy.py"}
    assert "Your objective: usual" in write_report([run.folder]).read_text()
