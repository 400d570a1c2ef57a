"""The `state` of a function of the whole batch, through stops and resumes on the fake host."""

import pytest
import torch

from tests.support.runs import ACTOR

SOURCE = """
import torch

def walk(mask, state, step, log):
    state["place"] = state.get("place", torch.zeros(3, dtype=torch.float64)) + torch.rand(3)
    state[step] = True
    log("place", state["place"].sum())
    log("steps", len(state) - 1)
    return mask

def other(mask, state, log):
    log("steps", len(state))
    return mask
"""


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    (file := tmp_path_factory.mktemp("functions") / "mine.py").write_text(SOURCE)
    return lambda name: (f"algorithm.token_weight.fn={file}:{name}", "algorithm.token_weight.scope=batch")


def calling(fails_at=None, stops_at=None):
    def react(host, event):
        if event == "advantages":
            (function,) = host.spec.objective.batch_functions
            host.run.functions.on_whole_batch(function, {"mask": torch.ones(2, 3).bool()}, host.run.updater.info)
        if (host.step, event) == (fails_at, "update"):
            raise RuntimeError("out of memory")
        if (host.step, event) == (stops_at, "update"):
            host.signal = "SIGTERM"

    return react


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
@pytest.mark.parametrize("end", [{"stops_at": 3}, {"fails_at": 2}, {"fails_at": 4}], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(launch, overrides, mode, end):
    settings = (*overrides("walk"), f"trainer.v1.trainer_mode={mode}")
    whole, broken = launch(*settings, react=calling()), launch(*settings, react=calling(**end))
    resumed = launch(*settings, react=calling(), after=broken)
    assert broken.error and resumed.resumed_from and resumed.curve("objective/steps") == [1, 2, 3, 4]
    places = torch.tensor(whole.curve("objective/place"), dtype=torch.float64)
    assert resumed.curve("objective/place") == places.tolist() and len(set(places.diff().tolist())) == 3


def test_another_function_starts_with_an_empty_state(launch, overrides):
    first = launch(*overrides("walk"), f"{ACTOR}.ppo_epochs=2", react=calling(stops_at=2))
    assert launch(*overrides("other"), react=calling(), after=first).curve("objective/steps") == [1, 2, 0, 0]
