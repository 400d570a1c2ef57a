"""The adapter where trees of verl differ. `make test-trees` runs this file on each of them."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.replica import TokenOutput

from tests.contract.conftest import INSTALLED
from tests.support.configs import config_with
from tests.support.runs import ROLLOUT, TEACHER, TINY
from tests.support.tiny_models import save_prompts
from verl_opd.config.guards import apply_guards
from verl_opd.integration import contract
from verl_opd.integration.batch.batch_layout import GIVEN
from verl_opd.integration.contract.trees import digest_of
from verl_opd.integration.evaluate import validator
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.rollout.agent_worker import AgentWorker
from verl_opd.integration.rollout.openenv_loop import OpenEnvLoop
from verl_opd.integration.rollout.scoring import metrics_of_the_scored


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    data = save_prompts(tmp_path_factory.mktemp("data") / "a.parquet", tiny.prompts, response=tiny.prompts)
    paths = f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"
    options = f"data.train_files={data}", f"{ROLLOUT}.n=3", "distillation.off_policy.share=0.5"
    config = config_with("algorithm=opd", "hardware=cpu", *TINY, *paths, *options)
    return apply_guards(config, VerlInspector(), launching=False)


@pytest.fixture
def play(guarded, monkeypatch):
    """One prompt through the real agent worker. Gives its status, its stored rows, and the prompts that were sent."""
    statuses, stored, sent = [], [], []

    async def put(tag, **_):
        statuses.append(tag["status"])

    async def put_rows(fields, **_):
        stored.append(fields[0])

    queue = SimpleNamespace(init=lambda: None, async_kv_put=put, async_kv_batch_put=put_rows)
    monkeypatch.setattr(agent_loop_tq, "tq", queue)

    async def generate(request_id, *, prompt_ids, **_):
        sent.append(prompt_ids)
        return TokenOutput(token_ids=[5, 6], log_probs=[-1.0, -2.0], extra_fields={})

    async def run(messages, failing=(), **columns):
        worker = AgentWorker(guarded.config, SimpleNamespace(generate=generate), None, None)
        tools_of, sessions = worker._tools_of, iter(range(3))
        worker._tools_of = lambda row: 1 / 0 if next(sessions) in failing else tools_of(row)  # before any waiting
        row = {"uid": "a", "raw_prompt": messages, "agent_name": "single_turn_agent", "global_steps": 1} | columns
        await worker._run_prompt(row, {}, {"step": 1, "sample_index": 0, "rollout_n": 0, "validate": False})
        assert not worker._open_prompts
        return SimpleNamespace(status=statuses[-1], stored=stored, sent=sent, worker=worker)

    return lambda *arguments, **options: asyncio.run(run(*arguments, **options))


@pytest.fixture(scope="module")
def render(tiny):
    return partial(AutoTokenizer.from_pretrained(tiny.student).apply_chat_template, return_dict=False)


def test_the_plan_knows_this_tree(guarded):
    assert "never run with verl" not in guarded.plan, f"Its digest is {digest_of(INSTALLED)}"


def test_the_plan_points_to_the_selftest_on_another_tree(guarded, monkeypatch):
    monkeypatch.setattr(contract.installed_contract(), "untested", "verl 2.0 in /here")
    plan = apply_guards(guarded.asked, VerlInspector(), launching=False).plan
    assert "never run with verl 2.0 in /here. `verl-opd selftest`" in plan


def test_a_setting_is_refused_exactly_where_the_tree_lacks_it():
    config = config_with(
        "algorithm=opd", "trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.hybrid_engine=false"
    )
    refusal = contract.installed_contract().refusal_of(config)
    if hasattr(LLMServerManager, "create_empty"):
        assert refusal is None
    else:
        assert "actor_rollout_ref.hybrid_engine=false needs it" in refusal and refusal.endswith("verl==0.9.1")


@pytest.mark.parametrize("empty", [None, ""])
def test_a_row_with_an_empty_agent_name_takes_the_default_loop(play, render, tiny, empty):
    question = [{"role": "user", "content": tiny.prompts[0]}]
    played = play(question, agent_name=empty)
    assert played.sent == [render(question, add_generation_prompt=True)] * 3 and len(played.stored) == 3


def test_a_turn_that_the_row_has_begun_is_continued(play, render, tiny):
    question = [{"role": "user", "content": tiny.prompts[0]}]
    messages = [*question, {"role": "assistant", "content": tiny.prompts[1]}]
    played = play(messages)
    assert played.sent == [render(messages, continue_final_message=True)] * 3
    assert [row["responses"].tolist() for row in played.stored] == [[5, 6]] * 3


def test_a_given_answer_is_stored_once_whatever_rollout_n_is(play, render, tiny):
    question, answer = [{"role": "user", "content": tiny.prompts[0]}], tiny.prompts[1]
    played = play(question, response=answer, **{GIVEN: True})
    (row,) = played.stored
    assert (played.status, played.sent) == ("finished", [])
    assert row["prompts"].tolist() == render(question, add_generation_prompt=True)
    whole = render([*question, {"role": "assistant", "content": answer}])
    assert row["input_ids"].tolist() == whole[: len(row["input_ids"])] and len(row["responses"]) > 1


def test_an_environments_first_prompt_is_the_templates(play, render, tiny):
    question = [{"role": "user", "content": tiny.prompts[0]}]
    loop = play(question, response="w5", **{GIVEN: True}).worker._given_loop  # any of verl's loops will do
    assert OpenEnvLoop._whole_prompt(loop, question) == render(question, add_generation_prompt=True)


@pytest.mark.parametrize(("failing", "status"), [((0,), "finished"), ((0, 1), "finished"), ((0, 1, 2), "failure")])
def test_verl_hears_only_of_a_group_with_no_episode_left(play, tiny, failing, status):
    played = play([{"role": "user", "content": tiny.prompts[0]}], failing)
    assert (played.status, len(played.stored)) == (status, 3 - len(failing))


def test_validation_takes_a_lost_answer_and_sources_with_different_values():
    """Prompt b has lost one of its two answers, and only `sums` has an accuracy."""
    sources, uids = ["sums"] * 3 + ["chat"] * 2, list("aabcc")
    values = {"reward": [1, 0, 1, 0.5, 0], "acc": [1, 0, 1, None, None]}
    metrics = metrics_of_the_scored(partial(PPOTrainer._val_metrics_update, None), sources, uids, values, [2] * 5)
    means = {name: value for name, value in metrics.items() if name.startswith("val-core") and "/mean@" in name}
    assert means == {"val-core/sums/acc/mean@2": 0.75, "val-core/chat/reward/mean@2": 0.25}


def test_validation_gives_the_unbiased_pass_at_k_where_answers_are_right_or_wrong():
    sources, uids = ["sums"] * 8 + ["chat"] * 4, list("aaaabbbbcccc")
    values = {"reward": [0.5] * 12, "acc": [True, *[False] * 7, *[None] * 4]}
    metrics = metrics_of_the_scored(partial(PPOTrainer._val_metrics_update, None), sources, uids, values, [2] * 12)
    passes = {name: value for name, value in metrics.items() if "pass@" in name}
    assert passes == {"val-aux/sums/acc/pass@2": 0.25, "val-aux/sums/acc/pass@4": 0.5}
    assert metrics["val-core/sums/acc/best@4/mean"] < 0.4


def test_eval_gets_verls_metrics():
    episodes = [
        validator._Episode("sums", uid, {"reward": reward}, 2, 1, False, None)
        for uid, reward in zip("01", (1, 0), strict=True)
    ]
    assert validator._verls_metrics(episodes)["val-core/sums/reward/mean@1"] == 0.5
