"""`verl-opd generate` on verl's rollout engines. test_conversations trains on what the command writes."""

import os
import shlex
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

from tests.support import reference
from tests.support.runs import RESPONSE_LENGTH, ROLLOUT, TEACHER, TINY, added_teacher, require_isolation
from tests.support.tiny_models import CHAT_STOP, load_model, make_prompts, make_tokenizer, save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
PROMPTS = make_prompts(64, seed=2)


def start_generate(output, *overrides, python=None, env=None):
    require_isolation()
    command = [
        sys.executable,
        "-c",
        "import sys; from verl_opd.cli.main import main; sys.exit(main())",
        "generate",
        output,
    ]
    warm = [f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(python)}'"] if python else []
    launch = ["algorithm=opd", "hardware=cpu", *TINY, f"{ROLLOUT}.temperature=0", *warm, *overrides]
    return subprocess.Popen([*command, *launch], env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}))


def greedy_answers(teacher, prompts):
    episodes = reference.greedy_episodes(load_model(teacher), prompts, RESPONSE_LENGTH, [CHAT_STOP])
    texts = [make_tokenizer().decode([token for token in each.response if token != CHAT_STOP]) for each in episodes]
    return episodes, [(text, each.response[-1] == CHAT_STOP) for text, each in zip(texts, episodes, strict=True)]


def answers_in(output):
    return [(row["response"], row["response_stopped"]) for row in pq.read_table(output).to_pylist()]


def test_killed_halfway_it_ends_with_the_teachers_greedy_answers(tiny, warm, tmp_path):
    teacher = tiny.student  # some of its answers stop
    data, output = save_prompts(tmp_path / "prompts.parquet", PROMPTS), tmp_path / "answered.parquet"
    overrides = (f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={teacher}")
    overrides += (f"data.train_files={data}", f"{ROLLOUT}.max_num_seqs=1")
    log = tmp_path / "answered.answers.sqlite-wal"
    with start_generate(output, *overrides, python=warm) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size > 200_000):  # some 20 answers
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9 and not output.exists()
    assert start_generate(output, *overrides, "trainer.n_gpus_per_node=2", python=warm).wait(600) == 0
    _, expected = greedy_answers(teacher, PROMPTS)
    assert answers_in(output) == expected and {stopped for _, stopped in expected} == {True, False}


def test_a_teacher_in_the_pool_and_the_student_itself(tiny, warm, tmp_path):
    data = save_prompts(tmp_path / "prompts.parquet", PROMPTS[:8], data_source=["a"] * 4 + ["b"] * 4)
    teachers = (
        f"{TEACHER}.placement=self",
        f"{TEACHER}.key=a",
        *added_teacher("b", model_path=tiny.teacher, placement="pool"),
    )
    overrides = (f"actor_rollout_ref.model.path={tiny.student}", *teachers, f"data.train_files={data}")
    assert start_generate(tmp_path / "out.parquet", *overrides, python=warm).wait(600) == 0
    expected = greedy_answers(tiny.student, PROMPTS[:4])[1] + greedy_answers(tiny.teacher, PROMPTS[4:8])[1]
    assert answers_in(tmp_path / "out.parquet") == expected
