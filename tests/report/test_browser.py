"""What a real browser makes of the page."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder, Sample, Step

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
SCRIPT = "</title></svg><script>document.body.id = 'ran'</script>"
IMAGE = '"><img src=x onerror="document.body.id=\'ran\'">'


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.add(dict(attributes).get("id"))

    def handle_data(self, data):
        self.texts.append(data)


def loaded_in_chromium(page, profile):
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={profile}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),  # it will not start as root
        "--dump-dom",
        page.as_uri(),
    ]
    return Document(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=90).stdout)


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_markup_from_a_model_or_a_user_stays_text(tmp_path):
    run = RunFolder(tmp_path / IMAGE)
    run.add_launch(0, {"verl": SCRIPT}, {"actor_rollout_ref": {"model": {"path": IMAGE}}})
    sample = Sample("val", f"Prompt {SCRIPT}", [SCRIPT, IMAGE], [1.0, None], 0.0)
    run.add_step(Step(0, {f"val-core/{SCRIPT}/acc/mean@1": 1.0}, [sample]))

    document = loaded_in_chromium(write_report([run.path]), tmp_path / "profile")

    assert {SCRIPT, IMAGE, f"Prompt {SCRIPT}", f"Validation accuracy: {SCRIPT}"} <= set(document.texts)
    assert "circle" in document.tags
    assert not document.tags & {"script", "img"}
    assert "ran" not in document.ids
