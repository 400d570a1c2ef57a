"""The events that a host tells a run of, so that the fake host can be held to verl's real loop."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch


def note_events(note):
    """Until the stack that it gives is closed. How often a host waits is a matter of chance."""
    from verl_opd.training.run import TrainingRun
    from verl_opd.training.updater import Updater

    def noting(event):
        @functools.wraps(event)
        def noted(*arguments, **options):
            note(event.__name__)
            return event(*arguments, **options)

        return noted

    stack = ExitStack()
    for owner in (TrainingRun, Updater):
        for name, event in list(vars(owner).items()):
            if callable(event) and not name.startswith("_") and name != "waiting":
                stack.enter_context(patch.object(owner, name, noting(event)))
    return stack


def assert_the_fake_host_does_the_same(run, folder):
    """`run` is a real one that was launched once, and ran to its end."""
    from omegaconf import OmegaConf

    from tests.support.fake_host import FakeHost
    from verl_opd.config.loop import loop_of
    from verl_opd.config.spec import spec_of
    from verl_opd.runs.folder import RunFolder

    (launch,) = RunFolder(run.records).launches()
    config, events = OmegaConf.create(launch.config), []
    spec, keys = (
        replace(spec_of(config), run_folder=folder, keep_best=None),
        SimpleNamespace(**launch.config["trainer"]),
    )
    with note_events(events.append):
        FakeHost(spec, loop_of(config), keys, lambda host, event: None, prompts=10_000).launch()
    assert (run.folder / "run_events.txt").read_text().split() == events
