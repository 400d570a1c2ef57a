import functools
import os
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.fake_host import FakeHost, Killed
from tests.support.given_data import save_answered
from tests.support.runs import REWARD, TEACHER, TINY
from verl_opd.config.guards import apply_guards
from verl_opd.config.loop import loop_of
from verl_opd.config.spec import Resume, spec_of
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.history import open_run
from verl_opd.runs.json_lines import read_lines
from verl_opd.runs.resume import Parts, newest_whole
from verl_opd.training import records, rollout_watch


@pytest.fixture(scope="session")
def guarded(tiny, tmp_path_factory):
    """What the real guards make of some overrides."""
    data, inspector = save_answered(tmp_path_factory.mktemp("given") / "data.parquet", tiny.prompts), VerlInspector()
    base = ["algorithm=opd", "hardware=cpu", *TINY, *REWARD, f"data.train_files={data}", f"data.val_files={data}"]
    base += [f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"]
    base += [
        "trainer.total_training_steps=4",
        "trainer.total_epochs=100",
        "trainer.save_freq=2",
        "trainer.test_freq=-1",
    ]

    @functools.cache
    def guard(*overrides):
        config = apply_guards(config_with(*base, *overrides), inspector, launching=False).config
        return spec_of(config), loop_of(config), OmegaConf.to_container(config.trainer, resolve=True)

    return guard


@pytest.fixture
def launch(guarded, tmp_path, monkeypatch):
    """Runs a fake host to its end, and gives it with its `error`. A run resumes the folder of the one it is `after`.

    `keys` are those of verl's loop under `trainer`, and `of_spec` replaces fields of the spec. Neither is guarded.
    """
    monkeypatch.setattr(rollout_watch, "_SECONDS_BETWEEN_LOOKS", -1)
    monkeypatch.setattr(records, "installed_versions", lambda names: {})
    monkeypatch.setattr(os, "fsync", lambda file: None)
    numbers = count()

    def run(*overrides, after=None, react=lambda host, event: None, prompts=64, new_data=False, of_spec=(), **keys):
        spec, loop_spec, trainer = guarded(*overrides)
        folder = after.spec.run_folder if after else tmp_path / str(next(numbers))
        checkpoint = newest_whole(folder, Parts(actor=["model"]))[0]
        open_run(folder, checkpoint)
        spec = replace(spec, run_folder=folder, resume=checkpoint and Resume(checkpoint, new_data), **dict(of_spec))
        loop_spec = replace(loop_spec, val_only=keys.get("val_only", False))
        host = FakeHost(spec, loop_spec, SimpleNamespace(**trainer | keys), react, prompts)
        host.resumed_from, host.error = checkpoint.step if checkpoint else 0, None
        try:
            host.launch()
        except (Exception, Killed) as error:
            host.error = error
        assert not host.violations, host.events
        assert not isinstance(host.error, AssertionError | TypeError | AttributeError | LookupError), repr(host.error)
        written = RunFolder(spec.evaluation_folder or folder)
        host.steps = {step.step: step for step in written.steps()}
        host.said = b"".join(line for _, line in read_lines(written.notices_path)).decode() + str(host.error or "")
        host.curve = lambda name: [step.metrics[name] for step in host.steps.values() if name in step.metrics]
        host.kept = sorted(int(path.parent.name.rpartition("_")[2]) for path in folder.glob("global_step_*/actor"))
        return host

    return run
