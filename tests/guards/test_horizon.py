import re

import pytest

from tests.support.runs import REWARD, ROLLOUT
from tests.support.tiny_models import save_prompts
from verl_opd.config.guards.findings import Refused
from verl_opd.config.paths import anchor_paths

KEYS = "distillation.horizon"
LINE = f"{KEYS}.start=4 {KEYS}.steps=5"
FUNCTIONS = """
def fine(step, horizon, metrics, *, more=1): return horizon + more * (metrics["actor/loss"] < 1)
def fraction(step, horizon, metrics): return horizon * 1.5
def zero(step, horizon, metrics): return 0
def too_few(step): return 5
"""
REFUSED = {
    f"{KEYS}.start=11 {KEYS}.steps=5": f"{KEYS}.start=11 is beyond data.max_response_length=10",
    f"{LINE} {KEYS}.end=11": f"Set {KEYS}.end=10 or less",
    **{f"{KEYS}.start={value} {KEYS}.steps=5": f"{KEYS}.start={value}" for value in ("0", "-3", "2.5", "true", "many")},
    f"{KEYS}.steps=5": f"{KEYS}.steps needs {KEYS}.start",
    f"{KEYS}.fn=adaptive": f"{KEYS}.fn needs {KEYS}.start",
    f"{KEYS}.start=4": f"Set one of {KEYS}.steps and {KEYS}.fn",
    f"{LINE} {KEYS}.fn=adaptive": f"Set one of {KEYS}.steps and {KEYS}.fn",
    f"{LINE} +{KEYS}.options.factor=2": f"only {KEYS}.fn takes any",
    f"{KEYS}.start=6 {KEYS}.end=5 {KEYS}.fn=adaptive": f"is above {KEYS}.end=5",
    f"{KEYS}.start=4 {KEYS}.fn=adaptiv": "adaptive",
    f"{KEYS}.start=4 {KEYS}.fn=adaptive +{KEYS}.options.factor=0.5": "factor=0.5 must be above 1",
    f"{KEYS}.start=4 {KEYS}.fn=mine.py:fine +{KEYS}.options.mor=2": "unexpected keyword argument 'mor'",
    f"{KEYS}.start=4 {KEYS}.fn=mine.py:fin": "the nearest is fine",
    f"{KEYS}.start=4 {KEYS}.fn=mine.py:fraction": "gives 6.0 for step 2. Return an integer above 0",
    f"{KEYS}.start=4 {KEYS}.fn=mine.py:zero": "gives 0 for step 2",
    f"{KEYS}.start=4 {KEYS}.fn=mine.py:too_few": "f(step, horizon, metrics, **options)",
    f"{LINE} algorithm=opd_grpo {' '.join(REWARD)}": "this run trains on rewards, which need whole ones",
    f"{LINE} algorithm.filter_groups.enable=true": "goes by the rewards of whole ones",
    f"{LINE} reward.reward_model.enable=true reward.reward_model.model_path={{teacher}}": "would grade them",
    f"{LINE} {ROLLOUT}.agent.default_agent_loop=tool_agent": "limits one turn",
    f"{LINE} data.train_files=agents.parquet": "rows with the agent loop tool_agent",
}


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    save_prompts(tmp_path / "agents.parquet", tiny.prompts, agent_name=["single_turn_agent"] * 7 + ["tool_agent"])


@pytest.mark.parametrize("overrides", REFUSED)
def test_refusals(guard, overrides):
    with pytest.raises(Refused, match=re.escape(REFUSED[overrides])):
        guard(*overrides.split())


def test_the_plan_gives_the_line_and_a_reward_that_is_only_logged_may_stay(guard):
    plan = guard(*LINE.split(), *REWARD).plan
    assert "horizon    4 tokens in step 1, and 10 from step 5 on; validation has all 10" in plan


def test_a_users_function_is_found_from_any_folder_and_fingerprinted(guard, tmp_path):
    guarded = guard(f"{KEYS}.start=4", f"{KEYS}.fn=mine.py:fine", f"+{KEYS}.options.more=2")
    assert "and then by mine.py:fine, up to 10" in guarded.plan
    assert guarded.config.verl_opd.fingerprints["distillation/horizon/fn"]
    anchor_paths(guarded.config, ())
    assert guarded.config.distillation.horizon.fn == f"{tmp_path}/mine.py:fine"
