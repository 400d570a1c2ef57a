"""`verl-opd eval` against greedy answers from plain transformers."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from tests.e2e.test_agents import TURN_TOKENS, TURNS, play
from tests.support import byte_models, fit_reference, reference
from tests.support.environments import serve_test_environment
from tests.support.given_data import save_answered
from tests.support.run_extras import letters, low_words
from tests.support.runs import ACTOR, RESPONSE_LENGTH, REWARD, ROLLOUT, TEACHER, TINY, added_teacher, require_isolation
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import (
    CHAT_STOP,
    chat,
    load_adapted,
    load_model,
    make_prompts,
    prompt_ids,
    save_adapter,
    save_model,
    save_prompts,
)
from verl_opd.report import write_report
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.scores import FIT_MEANS, evaluations_in

pytestmark = pytest.mark.e2e
PROMPTS, SOURCES = make_prompts(12, seed=2), ["a"] * 8 + ["b"] * 4
MODEL = "actor_rollout_ref.model"


def run_eval(folder, *overrides, python=None, status=0, env=None):
    require_isolation()
    command = [sys.executable, "-c", "import sys; from verl_opd.cli.main import main; sys.exit(main())", "eval"]
    if python:
        command = [*python, str(Path(sys.executable).with_name("verl-opd")), "eval"]
        overrides += (f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(python)}'",)
    output = folder.with_suffix(".json")
    launch = ["hardware=cpu", f"trainer.default_local_dir={folder}", *overrides]
    done = subprocess.run(
        [*command, "--json", output, *launch],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr[-6000:]
    return SimpleNamespace(out=done.stdout, log=done.stdout + done.stderr, metrics=json.loads(output.read_text()))


@pytest.fixture(scope="module")
def launch(tiny, tmp_path_factory):
    too_long = " ".join(["w1"] * 40)
    hints = [f"w9 {prompt}" for prompt in [*PROMPTS, too_long]]
    path = tmp_path_factory.mktemp("val") / "val.parquet"
    loops = ["single_turn_agent"] * 7 + [None] * 6  # as two joined files have them
    data = save_prompts(path, [*PROMPTS, too_long], data_source=[*SOURCES, "b"], hint=hints, agent_name=loops)
    models = (f"{MODEL}.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}")
    return "algorithm=opd", *TINY, *models, *REWARD, f"data.train_files={data}", f"data.val_files={data}"


def greedy(model, folder, prompts, reward=low_words, stops=(CHAT_STOP,), length=RESPONSE_LENGTH):
    """The score, length and truncation of each answer."""
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        ids = tokenizer.apply_chat_template(chat(prompt), add_generation_prompt=True, return_dict=False)
        answer = reference.greedy(model, ids, length, stops)
        answers.append(
            (reward(tokenizer.decode(answer, skip_special_tokens=True)), len(answer), answer[-1] not in stops)
        )
    return answers


def assert_scores(folder, result, name, answers, sources=SOURCES):
    (stored,) = [model for model in evaluations_in(folder)[-1].models if model.name == name]
    assert set(stored.sources) == set(sources)
    for source, found in stored.sources.items():
        scores, lengths, cuts = zip(
            *(each for each, its in zip(answers, sources, strict=True) if its == source), strict=True
        )
        assert list(found.by_prompt.values()) == pytest.approx(scores), (name, source)
        assert (found.mean_length, found.truncated_share) == pytest.approx((fmean(lengths), fmean(cuts)))
        assert result.metrics[name][f"val-core/{source}/acc/mean@1"] == pytest.approx(fmean(scores))
        assert rows_about(result, source, name)[0][2:4] == [str(len(scores)), f"{fmean(scores):.3f}"]


def rows_about(result, source, name):
    """In the tables of scores, pass@k and fit."""
    return [line.split() for line in result.out.splitlines() if line.split()[:2] == [source, name]]


def verls(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("val-")}


def assert_fit(result, name, source, student, teacher, episodes, rewards=None, **options):
    expected = fit_reference.fit(student, teacher, episodes, rewards, **options)
    found = {key: result.metrics[name][f"fit/{source}/{key}"] for key in expected}
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5), name
    assert rows_about(result, source, name)[-1][2:7] == [
        str(len(episodes)),
        *(f"{found[key]:.3f}" for key in FIT_MEANS[:4]),
    ]


def greedy_episodes(model, prompts, hinted=False):
    episodes = reference.greedy_episodes(model, prompts, RESPONSE_LENGTH, [CHAT_STOP])
    for episode, prompt in zip(episodes, prompts, strict=True):
        episode.teacher_prompt = prompt_ids(f"w9 {prompt}") if hinted else None
    return episodes


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.parent.name != "scores"}


def test_a_base_model_a_teacher_and_two_checkpoints(tiny, launch, warm, tmp_path):
    """The second checkpoint is an adapter, where Megatron saves one. The third has nothing that transformers loads."""
    folder = tmp_path / "run"
    whole = save_model(folder / "global_step_2/actor/huggingface", seed=11)
    adapter = save_adapter(folder / "global_step_10/actor/model/huggingface/adapter", tiny.student)
    (folder / "global_step_12/actor").mkdir(parents=True)
    for step in (2, 10, 12):
        CheckpointLedger(folder).add(step)
    before = files_in(folder)

    result = run_eval(folder, *launch, python=warm)

    models = {"base": load_model(tiny.student), "teacher_model": load_model(tiny.teacher)}
    models |= {"global_step_2": load_model(whole), "global_step_10": load_adapted(tiny.student, adapter)}
    assert list(result.metrics) == list(models)
    expected = {name: greedy(model, tiny.student, PROMPTS) for name, model in models.items()}
    assert len({tuple(answers) for answers in expected.values()}) == 4
    for name, answers in expected.items():
        assert_scores(folder, result, name, answers)
    rewards = [reward for reward, _, _ in expected["base"]]
    for source, rows in (("a", slice(8)), ("b", slice(8, 12))):
        episodes = greedy_episodes(models["base"], PROMPTS[rows])
        assert_fit(result, "teacher_model", source, models["base"], models["teacher_model"], episodes, rewards[rows])
    assert "These answers are greedy" in result.out and "pass@" not in result.out
    assert result.log.count("Started a local Ray instance") == 1
    assert "1 of the 13 prompts" in result.out and "global_step_12 is left out" in result.out
    assert "accelerator" not in result.log.lower()
    assert files_in(folder) == before
    assert "global_step_10" in write_report([folder]).read_text()


@pytest.mark.slow
def test_a_teacher_whose_engines_do_not_start_costs_no_other_score(tiny, launch, warm, tmp_path):
    folder = tmp_path / "run"
    saved = save_model(folder / "global_step_2/actor/huggingface", seed=11)
    CheckpointLedger(folder).add(2)
    launch += (f"{MODEL}.external_lib=tests.support.too_large",)

    result = run_eval(folder, *launch, python=warm, status=1, env={"TOO_LARGE": str(tiny.teacher)})

    assert [name for name, metrics in result.metrics.items() if verls(metrics)] == ["base", "global_step_2"]
    assert "teacher_model: its fit was not measured. MemoryError: The card is full." in result.out
    assert_scores(folder, result, "global_step_2", greedy(load_model(saved), tiny.student, PROMPTS))
    assert "1 of 3 models have no score.\nThe engines of teacher_model did not start" in result.log
    assert "The card is full" in result.log.partition("have no score.")[2]


UNLESS_CUT = """
import time

def score(extra_info, **_):
    time.sleep(0.05)  # the other answers to the prompt arrive meanwhile
    reward = -1.0 if extra_info["truncated"] else 1.0
    with open(extra_info["log"], "a") as log:
        log.write(f"{extra_info['prompt']} {reward}\\n")
    return reward
"""


@pytest.mark.slow
def test_several_answers_to_repeated_prompts_while_a_live_run_deletes_checkpoints(tiny, launch, warm, tmp_path):
    folder, source = tmp_path / "run", "a\x1b[2J"
    for step in (1, 2, 3):
        save_model(folder / f"global_step_{step}/actor/huggingface", seed=step)
        CheckpointLedger(folder).add(step)
    (tmp_path / "reward.py").write_text(UNLESS_CUT)
    info = [{"prompt": row % 4, "log": str(tmp_path / "rewards")} for row in range(12)]
    data = save_prompts(tmp_path / "val.parquet", PROMPTS[:4] * 3, data_source=[source] * 12, extra_info=info)
    launch += (f"data.val_files={data}", "data.max_response_length=48", f"{MODEL}.external_lib=tests.support.pruning")
    launch += tuple(f"{ROLLOUT}.val_kwargs.{each}" for each in ("n=4", "temperature=1", "do_sample=true"))
    launch += (f"reward.custom_reward_function.path={tmp_path}/reward.py", "reward.custom_reward_function.name=score")

    result = run_eval(folder, *launch, f"{TEACHER}.placement=self", f"{TEACHER}.model_path=null", python=warm)

    assert list(result.metrics) == ["base", "teacher_model", "global_step_3"]
    assert all(f"global_step_{step} is left out, since it was deleted" in result.out for step in (1, 2))
    (evaluation,) = evaluations_in(folder)
    assert evaluation.first_copies == {str(row): str(row % 4) for row in range(4, 12)}
    for model in evaluation.models:
        found = model.sources[source]
        assert fmean(found.by_prompt.values()) == pytest.approx(1 - 2 * found.truncated_share)
        assert any(abs(score) < 1 for score in found.by_prompt.values()) and found.extremes == [-1, 1]
    rewards = [tuple(map(float, line.split())) for line in (tmp_path / "rewards").read_text().splitlines()]
    for name, given in (("base", rewards[:48]), ("global_step_3", rewards[48:])):
        prompts = [[reward for prompt, reward in given if prompt == number] for number in range(4)]
        by_counting = {k: fmean(fit_reference.pass_at_k(each, k) for each in prompts) for k in (1, 4, 12)}
        assert {k: result.metrics[name][f"eval/{source}/pass@{k}"] for k in by_counting} == pytest.approx(by_counting)
        printed = list(map(float, rows_about(result, r"a\x1b[2J", name)[1][2::4]))
        assert printed == pytest.approx(list(by_counting.values()), abs=6e-4)
    itself = {key.rpartition("/")[2]: value for key, value in result.metrics["teacher_model"].items()}
    assert (itself["answers"], itself["overlap_ratio"], itself["auroc"]) == (48, 1, 0.5)
    assert itself["topk_reverse_kl"] == pytest.approx(0, abs=1e-6) and "has little to learn" in result.out
    assert r"a\x1b[2J: its 12 rows hold 4 distinct" in result.out and source not in result.log


FAULTS_IN_TURN = """
from tests.support.run_extras import fickle

waiting = {}

def score(solution_str, extra_info, **_):
    faults = waiting.setdefault(extra_info["faults"], extra_info["faults"].split())
    return fickle(solution_str, {"fault": faults.pop() if faults else None})
"""


@pytest.mark.slow
def test_failed_rewards_are_counted_and_left_out_up_to_the_allowed_share(tiny, launch, warm, tmp_path):
    folder, faults = tmp_path / "run", ["nan", "none", "hang", *[""] * 8, "raise raise"]
    (tmp_path / "reward.py").write_text(FAULTS_IN_TURN)
    info = [{"faults": each} for each in faults]
    data = save_prompts(tmp_path / "val.parquet", PROMPTS, data_source=["a"] * 12, extra_info=info)
    launch += (f"data.val_files={data}", f"{ROLLOUT}.val_kwargs.n=2")
    launch += (f"reward.custom_reward_function.path={tmp_path}/reward.py", "reward.custom_reward_function.name=score")
    launch += (f"{TEACHER}.placement=self", f"{TEACHER}.model_path=null", "trainer.max_reward_seconds=2")
    share = "distillation.teacher_requests.max_failed_share"

    result = run_eval(folder, *launch, f"{share}=0.25", python=warm)

    scores = [score for score, _, _ in greedy(load_model(tiny.student), tiny.student, PROMPTS[:11])]
    found = evaluations_in(folder)[0].models[0].sources["a"]
    assert list(found.by_prompt.values()) == pytest.approx(scores)
    assert found.failed == {"0": 1, "1": 1, "2": 1, "11": 2}
    assert result.metrics["base"]["val-core/a/acc/mean@2"] == pytest.approx(fmean(scores))
    assert result.metrics["base"]["val-aux/failures"] == 5
    row = rows_about(result, "a", "base")[0]
    assert (row[3], row[-1]) == (f"{fmean(scores):.3f}", "5") and "The reward function score of" in result.out

    info = [{"faults": "freeze"}, {"faults": ""}]
    frozen = save_prompts(tmp_path / "frozen.parquet", PROMPTS[:2], data_source=["a"] * 2, extra_info=info)
    stopped = run_eval(folder, *launch, f"data.val_files={frozen}", f"{ROLLOUT}.val_kwargs.n=1", python=warm, status=1)
    assert f"1 of its 2 answers failed, which is more than {share}=0.1" in stopped.log
    assert "function score of" in stopped.log and "froze it" in stopped.log and len(evaluations_in(folder)) == 1


@pytest.mark.slow
def test_a_real_run_with_lora_on_two_ranks_gives_the_scores_of_its_own_validations(tiny, launch, train, warm, tmp_path):
    """All its answers are given, so its engines get the adapter only to validate."""
    folder, answered = tmp_path / "run", save_answered(tmp_path / "answered.parquet", PROMPTS[:8])
    launch += (f"data.train_files={answered}", "distillation.off_policy.share=1", "data.val_batch_size=4")
    launch += (f"{MODEL}.lora_rank=4", f"{ACTOR}.optim.lr=0.03", "trainer.n_gpus_per_node=2", "trainer.save_freq=1")
    launch += ("trainer.total_training_steps=2", "trainer.test_freq=1", "trainer.val_before_train=true")
    run = train(*launch, folder=folder)
    before = files_in(folder)

    result = run_eval(folder, *launch, python=warm)

    assert files_in(folder) == before
    for step, name in enumerate(["base", "global_step_1", "global_step_2"]):
        model = load_model(folder / name / "actor/huggingface" if step else tiny.student)
        assert_scores(folder, result, name, greedy(model, tiny.student, PROMPTS))
        validated = {key: value for key, value in run.steps[step].metrics.items() if key.startswith("val-")}
        episodes = reference.greedy_episodes(model, PROMPTS, RESPONSE_LENGTH, [CHAT_STOP])
        kl, _ = reference.distillation_step(model, load_model(tiny.teacher), episodes)
        assert validated.pop("val-aux/teacher_kl") == pytest.approx(kl, rel=1e-3)
        assert result.metrics[name] == pytest.approx(validated)
    read = [answer for answers in evaluations_in(folder)[-1].fits[0].sources.values() for answer in answers]
    kl = sum(each.topk_reverse_kl * each.tokens for each in read) / sum(each.tokens for each in read)
    assert kl == pytest.approx(run.steps[0].metrics["val-aux/teacher_kl"], rel=1e-3)
    assert result.metrics["base"] != result.metrics["global_step_2"]
    assert 'title="run: the teacher"' in write_report([folder]).read_text()

    other = run_eval(
        folder,
        *launch,
        f"{MODEL}.path={tiny.tied_student}",
        f"{TEACHER}.placement=self",
        f"{TEACHER}.model_path=null",
        python=warm,
    )
    assert list(other.metrics) == ["base", "teacher_model"]
    assert other.metrics["base"] == verls(other.metrics["teacher_model"])
    assert "global_step_2 is left out, since it was trained from another" in other.out


@pytest.mark.slow
def test_before_any_training_with_a_served_teacher_and_one_in_the_pool(tiny, launch, warm, tmp_path):
    folder, served = tmp_path / "run", load_model(tiny.teacher)
    tokenizer = AutoTokenizer.from_pretrained(tiny.teacher)
    adapter = save_adapter(tmp_path / "adapter", tiny.student)

    @torch.no_grad()
    def write(request):
        assert request["temperature"] == 0
        ids = reference.greedy(served, request["prompt"], request["max_tokens"], request["stop_token_ids"])
        has_stopped = ids[-1] == CHAT_STOP
        return tokenizer.decode(ids[:-1] if has_stopped else ids), "stop" if has_stopped else "length"

    with serve_model(tiny.teacher, write=write) as server:
        teachers = (f"{TEACHER}.url={server.url}", f"{TEACHER}.key=a", f"{TEACHER}.prompt_key=hint")
        teachers += (
            *added_teacher("b", model_path=tiny.deep_teacher, placement="pool"),
            "distillation.n_gpus_per_node=1",
        )
        result = run_eval(folder, *launch, *teachers, f"{MODEL}.lora_adapter_path={adapter}", python=warm)

    assert list(result.metrics) == ["base", "teacher_model", "b"]
    assert_scores(folder, result, "base", greedy(load_adapted(tiny.student, adapter), tiny.student, PROMPTS))
    hinted = [f"w9 {prompt}" for prompt in PROMPTS[:8]]
    assert_scores(folder, result, "teacher_model", greedy(served, tiny.teacher, hinted), SOURCES[:8])
    assert_scores(folder, result, "b", greedy(load_model(tiny.deep_teacher), tiny.teacher, PROMPTS[8:]), SOURCES[8:])
    student = load_adapted(tiny.student, adapter)
    assert_fit(result, "teacher_model", "a", student, served, greedy_episodes(student, PROMPTS[:8], hinted=True))
    assert_fit(result, "b", "b", student, load_model(tiny.deep_teacher), greedy_episodes(student, PROMPTS[8:]))
    assert [path.name for path in folder.iterdir()] == ["scores"]


@pytest.mark.slow
def test_a_teacher_with_another_tokenizer(spellers, warm, tmp_path):
    folder, prompts = tmp_path / "run", byte_models.texts(8, seed=3)
    data = save_prompts(tmp_path / "val.parquet", prompts, data_source=["a"] * 8)
    launch = (
        "algorithm=opd",
        *TINY,
        f"{MODEL}.path={spellers['student']}",
        f"{TEACHER}.model_path={spellers['teacher']}",
    )
    launch += (f"data.train_files={data}", f"data.val_files={data}", "data.max_prompt_length=96", REWARD[0])

    result = run_eval(folder, *launch, "reward.custom_reward_function.name=letters", python=warm)

    for name, model in (("base", spellers["student"]), ("teacher_model", spellers["teacher"])):
        stops = [AutoTokenizer.from_pretrained(model).eos_token_id]
        assert_scores(folder, result, name, greedy(load_model(model), model, prompts, letters, stops), ["a"] * 8)
    fit = result.metrics["teacher_model"]
    assert fit["fit/a/answers"] == 8 and fit["fit/a/topk_reverse_kl"] > 0.01 and "compared by bytes" in result.out


@pytest.mark.slow
def test_a_teacher_that_fails_ends_it_with_the_cause_and_the_scores_so_far(tiny, launch, warm, tmp_path):
    folder = tmp_path / "run"
    launch += (
        f"{ROLLOUT}.val_kwargs.n=3",
        f"{ROLLOUT}.val_kwargs.temperature=1",
        f"{ROLLOUT}.val_kwargs.do_sample=true",
    )
    with serve_model(tiny.teacher, write=lambda request: ("", "abort")) as server:
        teacher = (f"{TEACHER}.url={server.url}", "distillation.teacher_requests.retries=0")
        result = run_eval(folder, *launch, *teacher, python=warm, status=1)
    assert "teacher_model cannot be validated" in result.log and "finish_reason=abort" in result.log
    assert not verls(result.metrics["teacher_model"]) and result.metrics["base"]["val-aux/a/acc/std@3"] > 0
    assert evaluations_in(folder)[0].models[0].sources["a"].answers == 24 and "95% interval" in result.out


@pytest.mark.slow
def test_episodes_in_an_environment_and_a_teachers_adapter(tiny, launch, warm, tmp_path):
    resets = [{"turns": TURNS, "delay": 0.0, "fault": "", "start": "begin"}] * len(PROMPTS)
    data = save_prompts(tmp_path / "episodes.parquet", PROMPTS, reset=resets)
    launch += (f"data.train_files={data}", f"data.val_files={data}", "data.max_response_length=48")
    adapter = save_adapter(tmp_path / "adapter", tiny.teacher)
    with serve_test_environment(capacity=64) as url:
        environment = f"openenv.url={url}", f"openenv.max_turn_tokens={TURN_TOKENS}"
        environment += (f"{TEACHER}.adapter_path={adapter}",)
        result = run_eval(tmp_path / "run", *launch, *environment, python=warm)
    for name, model in (("base", load_model(tiny.student)), ("teacher_model", load_adapted(tiny.teacher, adapter))):
        rewards = [play(model, prompt)[1] for prompt in PROMPTS]
        assert result.metrics[name]["val-core/unknown/reward/mean@1"] == pytest.approx(fmean(rewards))
    student = load_model(tiny.student)
    episodes = [play(student, prompt)[0] for prompt in PROMPTS]
    assert_fit(result, "teacher_model", "unknown", student, load_adapted(tiny.teacher, adapter), episodes)
