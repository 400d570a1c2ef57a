"""What release e4169bf stored still resumes and reports, and its keys and metrics still exist.

Each archive in released/ holds tiny models, prompts, and the folder of two steps of that release. None is rewritten.
"""

import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from tests.support.configs import config_with, leaves
from tests.support.runs import LOSS, Run
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e

# FSDP2's shards pickle torch's private classes, which differ between 2.13 and the 2.11 of verl's GPU pins.
ARCHIVE = "format_1.tar.gz" if torch.__version__ >= "2.13" else "format_1_torch_2.11.tar.gz"
# Steps 3 and 4 of an unbroken run of that release.
UNBROKEN = {
    "actor/loss": [7.488425, 7.349199],
    "actor/grad_norm": [13.937223, 14.361841],
    "actor/distillation/loss": [0.1601629, 0.1550368],
    "val-aux/teacher_kl": [0.5965687],
    "training/tokens": [235, 315],
}


def unpacked(folder):
    shutil.unpack_archive(Path(__file__).parent / "released" / ARCHIVE, folder)
    return folder / "run"


@pytest.fixture(scope="module")
def resumed(warm, tmp_path_factory):
    """Launched from the stored config.yaml itself, which has none of the later keys."""
    folder = tmp_path_factory.mktemp("released")
    stored = unpacked(folder)
    overrides = ("trainer.default_local_dir=run", "trainer.total_training_steps=4", f"{LOSS}.tail=auto")
    run = Run(folder, overrides, warm, config=stored / "config.yaml").in_subfolder("run")
    yield run.wait()
    run.kill()


def test_it_resumes_as_the_unbroken_run_went_on(resumed):
    assert list(resumed.steps) == [1, 2, 3, 4] and resumed.events.count(("update", "student")) == 2
    for metric, values in UNBROKEN.items():
        assert resumed.curve(metric)[-len(values) :] == pytest.approx(values, rel=1e-4), metric


def test_under_auto_it_keeps_the_tail_that_it_was_trained_with(resumed):
    assert "tail       bucket: the checkpoint was trained with it" in resumed.log
    assert f"changed    {LOSS}.tail" not in resumed.log


def test_every_metric_is_still_logged(resumed):
    assert resumed.steps[2].metrics.keys() <= resumed.steps[4].metrics.keys()


def test_every_key_still_exists(tmp_path):
    (launch,) = RunFolder(unpacked(tmp_path)).launches()
    config = OmegaConf.to_container(config_with("algorithm=opd_pg", "hardware=cpu"), resolve=True)
    # A launch adds these.
    stored = {key for key in leaves(launch.config) if not key.startswith(("verl_opd.facts.", "ray_kwargs."))}
    assert stored - set(leaves(config)) == set()


def test_it_reports_before_and_after_the_resume(resumed, tmp_path):
    for folder, tokens in ((unpacked(tmp_path), "160"), (resumed.records, "315")):
        page = write_report([folder]).read_text()
        assert "Validation KL to the teacher" in page and ">jsd<" in page and f">{tokens}<" in page
