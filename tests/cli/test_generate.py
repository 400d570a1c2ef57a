"""`verl-opd generate` against a mock server. Those that start verl's engines are in tests/e2e."""

import hashlib
import json
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.test_memory import PREPARE_AND_PRINT_PEAK
from tests.support import templates
from tests.support.configs import config_with
from tests.support.runs import REWARD, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_teacher
from tests.support.tiny_models import (
    CHAT_STOP,
    CHAT_TEMPLATE,
    make_prompts,
    make_tokenizer,
    prompt_ids,
    save_adapter,
    save_model,
    save_prompts,
)
from verl_opd import user_functions
from verl_opd.cli.main import main
from verl_opd.integration.launch import composing
from verl_opd.services import outages, service

PROMPTS = make_prompts(40)
TOKENIZER = make_tokenizer()


def answer_to(prompt):
    """The prompt's words backwards. Five or more do not fit."""
    words = prompt.split()[::-1]
    return " ".join(words[:5]), len(words) < 5


def backwards(request):
    text, has_stopped = answer_to(TOKENIZER.decode(request["prompt"]).split("user")[-1].split("<end>")[0])
    return text, "stop" if has_stopped else "length"


def low_share(text):
    return sum(int(word[1:]) < 42 for word in text.split()) / len(text.split())


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """Gives the arguments for a new server, which is `command.server`."""
    monkeypatch.setattr(composing, "compose", lambda overrides: config_with(*overrides))
    monkeypatch.setattr(service, "FIRST_PAUSE_SECONDS", 0.01)
    data = save_prompts(tmp_path / "prompts.parquet", PROMPTS, id=list(range(40)), data_source=["a", "b"] * 20)
    with ExitStack() as servers:

        def arguments(
            *overrides, flags=(), output="out.parquet", teacher=tiny.teacher, write=backwards, scores=None, **options
        ):
            arguments.server = servers.enter_context(serve_teacher(scores, model=teacher, write=write, **options))
            models = (f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={teacher}")
            launch = ("algorithm=opd", *models, f"{TEACHER}.url={arguments.server.url}", f"data.train_files={data}")
            launch += ("data.max_response_length=5", f"{ROLLOUT}.temperature=0", "distillation.off_policy.share=1")
            return ["generate", *flags, str(tmp_path / output), *launch, *overrides]

        yield arguments


@pytest.fixture
def generate(command, tmp_path):
    def run(*overrides, output="out.parquet", **options):
        assert main(command(*overrides, output=output, **options)) == 0
        return pq.read_table(tmp_path / output).to_pylist()

    return run


@pytest.fixture
def refusal(command, capsys):
    def run(*overrides, **options):
        assert main(command(*overrides, **options)) == 1
        return capsys.readouterr().err

    return run


@pytest.fixture
def endless_outages(monkeypatch):
    """The deadline passes as soon as a check has failed, and never before."""
    status = service.Service.status

    def late_once_away(server):
        found = status(server)
        return replace(found, since_reply=1e6, waited=1e6) if found.is_away and found.cause else found

    monkeypatch.setattr(service.Service, "status", late_once_away)
    monkeypatch.setattr(outages, "_SECONDS_BETWEEN_LOOKS", 0.01)


def assert_whole(rows, numbers=range(40)):
    found = [(row["id"], row["response"], row["response_stopped"]) for row in rows]
    assert found == [(number, *answer_to(PROMPTS[number])) for number in numbers]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_row_gets_its_answer_whether_it_stopped_and_its_score(generate, command, capsys, kind):
    requests = []
    rows = generate(
        *REWARD, f"{ROLLOUT}.top_p=0.9", kind=kind, write=lambda each: requests.append(each) or backwards(each)
    )
    assert_whole(rows)
    assert [row["response_score"] for row in rows] == [low_share(answer_to(text)[0]) for text in PROMPTS]
    assert sorted(command.server.requests) == sorted(map(prompt_ids, PROMPTS))
    asked = {"temperature": 0, "top_p": 0.9, "top_k": -1, "max_tokens": 5, "stop_token_ids": [CHAT_STOP]}
    assert asked.items() <= requests[0].items() and "40/40" in capsys.readouterr().err


def test_another_selection_asks_the_teacher_nothing(generate, command):
    assert {row["response_score"] for row in generate()} == {None}
    stopped = [number for number, text in enumerate(PROMPTS) if answer_to(text)[1]]
    right = [number for number, text in enumerate(PROMPTS) if low_share(answer_to(text)[0]) == 1]
    assert 0 < len(right) < len(stopped) < 40
    for flag, kept in (("--only-stopped", stopped), ("--only-correct", right)):
        assert_whole(generate(*REWARD, flags=[flag]), kept)
        assert not command.server.paths


def test_the_teacher_reads_its_own_template_and_its_opening_belongs_to_the_answer(generate, command, tmp_path):
    template = "w9 " + CHAT_TEMPLATE.replace("assistant {%", "assistant <think> {%")
    teacher = save_model(tmp_path / "thinker", 1, chat_template=template)
    rows = generate(f"{TEACHER}.system_prompt=w7", teacher=teacher, write=lambda _: ("w1<end>", "stop"))
    assert {row["response"] for row in rows} == {"<think> w1"}
    read = f"w9 <start> system w7 <end> <start> user {PROMPTS[0]} <end> <start> assistant <think>"
    assert TOKENIZER.encode(read) in command.server.requests


def test_each_teacher_answers_its_own_rows(generate, tiny):
    with serve_teacher(None, model=tiny.student, write=lambda _: ("w5", "stop")) as other:
        rows = generate(f"{TEACHER}.key=a", *added_teacher("b", model_path=tiny.student, url=other.url))
    assert_whole(rows[::2], range(0, 40, 2))
    assert [row["response"] for row in rows[1::2]] == ["w5"] * 20


def test_of_a_rows_teachers_the_heaviest_answers(generate, tiny):
    with serve_teacher(None, model=tiny.student, write=lambda _: ("w5", "stop")) as other:
        rows = generate(f"{TEACHER}.key='*'", *added_teacher("b", model_path=tiny.student, url=other.url, weight=2))
    assert_whole(rows[::2], range(0, 40, 2))
    assert [row["response"] for row in rows[1::2]] == ["w5"] * 20


def test_it_answers_the_prompts_that_training_would_use(generate, tmp_path, capsys):
    from verl.utils.dataset.rl_dataset import RLHFDataset

    overrides = ("data.max_prompt_length=10", "data.train_max_samples=20", "data.seed=3")
    rows = generate(*overrides)
    assert "exceed data.max_prompt_length=10 and are left out" in capsys.readouterr().out
    data = config_with("algorithm=opd", "data.filter_overlong_prompts_workers=null", *overrides).data
    verls = RLHFDataset([str(tmp_path / "prompts.parquet")], TOKENIZER, data, max_samples=20)
    assert_whole(rows, sorted(verls.dataframe["id"]))


def test_with_more_files_only_the_new_rows_are_answered(generate, command, tmp_path):
    generate()
    more = {"prompt": [{"role": "user", "content": "w1 w2"}], "response": "old", "note": "new"}
    (tmp_path / "more.jsonl").write_text(json.dumps(more))
    rows = generate(f"data.train_files=[{tmp_path}/prompts.parquet,{tmp_path}/more.jsonl]")
    assert_whole(rows[:40])
    assert (rows[40]["response"], rows[40]["note"], command.server.requests) == ("w2 w1", "new", [prompt_ids("w1 w2")])


HINTED = "[*messages[:-1], {{'role': 'user', 'content': {}}}]"


@pytest.fixture
def prompt_fn(tmp_path):
    """Saves a function that replaces the prompt by an expression, and gives the override."""

    def save(expression):
        header = "import random, pathlib\nchance = random.SystemRandom()\n"
        (tmp_path / "mine.py").write_text(f"{header}mine = lambda messages, row, group: {HINTED.format(expression)}")
        user_functions._run_file.cache_clear()
        return f"{TEACHER}.prompt_fn={tmp_path}/mine.py:mine"

    return save


def save_hints(folder, **changed):
    hints = [changed.get(f"row{number}", "w1 w2") for number in range(40)]
    save_prompts(folder / "prompts.parquet", PROMPTS, id=list(range(40)), hint=hints)


def responses(rows):
    return [row["response"] for row in rows]


def test_a_corrected_hint_is_answered_again_and_the_old_answer_is_kept(generate, command, prompt_fn, tmp_path, capsys):
    hinted = prompt_fn("row['hint']")
    save_hints(tmp_path)
    first = generate(hinted)
    save_hints(tmp_path, row3="w5 w6")
    assert responses(generate(hinted)) == ["w2 w1"] * 3 + ["w6 w5"] + ["w2 w1"] * 36
    assert command.server.requests == [prompt_ids("w5 w6")] and "1 row(s) have a stored" in capsys.readouterr().out
    save_hints(tmp_path)
    assert generate(hinted) == first and not command.server.requests


def test_a_change_to_the_function_or_its_own_files_counts_if_the_prompt_changes(generate, command, prompt_fn, tmp_path):
    generate(prompt_fn("'w1 w2'"))
    (hint := tmp_path / "hint").write_text("w1 w2")
    from_file = prompt_fn(f"pathlib.Path('{hint}').read_text()")
    assert responses(generate(from_file)) == ["w2 w1"] * 40 and not command.server.requests
    for words in ("w3 w4", "w5 w6"):
        hint.write_text(words)
        assert responses(generate(from_file)) == [answer_to(words)[0]] * 40


@pytest.mark.parametrize("draw", ["chance.choice([7, 8])", "random.randrange(80)"])
def test_a_random_function_keeps_its_answers_until_the_row_or_the_code_changes(
    generate, command, prompt_fn, tmp_path, draw
):
    hinted = prompt_fn(f"row['hint'] + ' w' + str({draw})")
    save_hints(tmp_path)
    first = generate(hinted)
    assert len(first) == len(command.server.requests) == 40
    assert generate(hinted) == first and not command.server.requests
    save_hints(tmp_path, row3="w5 w6")
    assert generate(hinted)[3]["response"].endswith("w6 w5") and len(command.server.requests) == 1
    assert all(text.endswith("w9") for text in responses(generate(prompt_fn(f"'w9 w' + str({draw})"))))


def test_an_edited_template_counts_and_the_date_in_a_template_does_not(generate, command, tmp_path):
    dated = "w{{ strftime_now('%f')[-2] }} " + CHAT_TEMPLATE
    teacher = save_model(tmp_path / "dated", 1, chat_template=dated)
    for template, asked in ((dated, 40), (dated, 0), ("w9 " + dated, 40)):
        make_tokenizer(chat_template=template).save_pretrained(teacher)
        assert_whole(generate(teacher=teacher))
        assert len(command.server.requests) == asked


def as_b0331f3_stored_it(folder):
    """It knew an answer by the teacher's name and the row's prompt."""
    with closing(sqlite3.connect(folder / "out.answers.sqlite")) as store, store:
        store.executescript("DROP TABLE prompts; DROP TABLE teachers")
        for number, row in enumerate(pq.read_table(folder / "prompts.parquet").to_pylist(), start=1):
            asked = json.dumps(("teacher_model", row["prompt"], None), sort_keys=True).encode()
            store.execute("UPDATE answers SET digest = ? WHERE row = ?", (hashlib.sha256(asked).digest()[:16], number))


def test_an_earlier_releases_answers_are_used_and_from_then_on_known_by_their_tokens(generate, command, tmp_path):
    teacher = save_model(tmp_path / "teacher", 1)
    generate(teacher=teacher)
    as_b0331f3_stored_it(tmp_path)
    for template, asked in ((CHAT_TEMPLATE, 0), ("w9 " + CHAT_TEMPLATE, 40), (CHAT_TEMPLATE, 0)):
        make_tokenizer(chat_template=template).save_pretrained(teacher)
        assert_whole(generate(teacher=teacher))
        assert len(command.server.requests) == asked


def test_an_earlier_releases_answers_to_a_prompt_fn_are_neither_trusted_nor_deleted(generate, prompt_fn, tmp_path):
    hinted = prompt_fn("row['hint']")
    save_hints(tmp_path)
    generate(hinted)
    as_b0331f3_stored_it(tmp_path)
    save_hints(tmp_path, row3="w5 w6")
    assert generate(hinted)[3]["response"] == "w6 w5"
    with closing(sqlite3.connect(tmp_path / "out.answers.sqlite")) as store:
        assert store.execute("SELECT count(*) FROM answers").fetchone() == (80,)


def test_other_weights_in_the_teachers_folder_are_refused(generate, refusal, tmp_path):
    generate(teacher=save_model(tmp_path / "teacher", 1))
    assert "holds other weights" in refusal(teacher=save_model(tmp_path / "teacher", 2))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_no_answer_of_other_weights_under_the_same_name_is_stored(generate, command, refusal, endless_outages, kind):
    tables = np.log(np.random.default_rng(0).dirichlet(np.ones(96), size=(2, 96)))
    right, other = (table.__getitem__ for table in tables)

    def write(request):
        if len(command.server.requests) <= 10:
            return backwards(request)
        command.server.score_fn = other
        return "w0", "stop"

    in_turn = "distillation.teacher_requests.max_concurrency=1"
    assert "other weights under the name" in refusal(in_turn, kind=kind, scores=right, write=write)
    assert "is not the teacher that wrote the stored answers" in refusal(kind=kind, scores=other)
    assert_whole(generate(kind=kind, scores=right))
    assert len(command.server.requests) == 30


@pytest.mark.parametrize("fault", ["503", "404", "hang_up", "not_json", "empty"])
def test_a_failed_request_is_sent_again(generate, fault):
    assert_whole(generate(misbehave=lambda ids, attempt: fault if attempt == 0 else None))


def test_an_answer_that_was_broken_off_is_not_kept_and_the_others_are(generate, command, refusal, tmp_path):
    def write(request):
        return ("w1", "abort") if request["prompt"] == prompt_ids(PROMPTS[30]) else backwards(request)

    message = refusal("distillation.teacher_requests.max_concurrency=1", write=write)
    assert "Row 31 of data.train_files got no answer" in message and "the same command goes on" in message
    assert not (tmp_path / "out.parquet").exists()
    assert_whole(generate())
    assert len(command.server.requests) == 10


def test_a_server_that_stays_away_stops_it(command, refusal, endless_outages):
    def swap(request):
        command.server.model = "another"
        return "", "abort"

    assert "it now serves" in refusal(write=swap)


def test_an_answer_may_take_longer_than_the_deadline_while_its_server_is_in_touch(generate, command, monkeypatch):
    clock = SimpleNamespace(now=0.0, read_at=time.monotonic())

    def now():
        """It stands still while the machine keeps this process waiting."""
        last, clock.read_at = clock.read_at, time.monotonic()
        clock.now += min(clock.read_at - last, 0.02)
        return clock.now

    def slow(request):
        until = clock.now + 2 * (request["prompt"] == prompt_ids(PROMPTS[0]))
        while now() < until:
            time.sleep(0.05)
        return backwards(request)

    monkeypatch.setattr(service, "_now", now)
    monkeypatch.setattr(outages, "_SECONDS_BETWEEN_LOOKS", 0.01)
    assert_whole(generate("trainer.max_outage_seconds=1.5", write=slow))


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"output": "out.jsonl"}, "must end in .parquet"),
        ([], {"output": "prompts.parquet"}, "both the output and in data.train_files"),
        ([], {"flags": ["--only-correct"]}, "--only-correct needs a reward function"),
        ([], {"max_model_len": 16}, "and its answer may have 17 tokens"),
        ([], {"api_key": "secret"}, "HTTP 401"),
        (["data.train_files=nowhere.parquet"], {}, "nowhere.parquet cannot be read"),
        (["data.prompt_key=id"], {}, "row 1 of data.train_files"),
        (["data.max_prompt_length=2"], {}, "no prompt that fits"),
        ([f"{TEACHER}.prompt_key=hint"], {}, "the teacher's prompt_key, is empty"),
        ([f"{TEACHER}.served_model_name=other"], {}, "served_model_name is other"),
        (["openenv.app=a:b"], {}, "writes one turn"),
        ([REWARD[0], "reward.custom_reward_function.name=math_of_the_row"], {}, "The reward fails on row 1"),
        ([f"data.custom_cls.path={SUPPORT}/own_data_sets.py"], {}, "data.custom_cls"),
        ([f"{TEACHER}.url=null", f"{ROLLOUT}.tensor_model_parallel_size=3"], {}, "takes 3 devices, and there are 8"),
    ],
)
def test_refusals_come_before_any_answer(refusal, command, overrides, options, message):
    assert message in refusal(*overrides, **options) and not command.server.requests


def test_a_teachers_adapter_is_not_ignored(refusal, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny.teacher)
    assert "has an adapter" in refusal(f"{TEACHER}.url=null", f"{TEACHER}.adapter_path={adapter}")


def test_answers_are_neither_mixed_nor_lost(generate, refusal, tmp_path, capsys):
    generate()
    store, output = tmp_path / "out.answers.sqlite", tmp_path / "out.parquet"
    assert f"other settings: {ROLLOUT}.temperature=0." in refusal(f"{ROLLOUT}.temperature=1")
    with closing(sqlite3.connect(store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "Another `verl-opd generate` is using it" in refusal()
        other.execute("PRAGMA user_version = 2")
        other.commit()
    assert "has format version 2" in refusal()
    store.unlink()
    assert "what it holds would be lost" in refusal()
    assert main(["prepare", str(tmp_path / "prompts.parquet"), str(output)]) == 1
    assert_whole(pq.read_table(output).to_pylist())


def test_killed_halfway_and_run_again_it_writes_what_the_unbroken_run_writes(generate, command, tmp_path):
    turns, halfway = threading.Semaphore(20), threading.Semaphore(0)

    def write(request):
        if not turns.acquire(blocking=False):
            halfway.release()
            command.server.stopping.wait()
        return backwards(request)

    arguments = command(*REWARD, "distillation.teacher_requests.max_concurrency=4", write=write)
    with subprocess.Popen([sys.executable, "-c", PREPARE_AND_PRINT_PEAK, *arguments]) as process:
        is_halfway = all(halfway.acquire(timeout=300) for _ in range(4))
        process.kill()
    assert is_halfway and not (tmp_path / "out.parquet").exists()
    assert_whole(generate(*REWARD))
    assert len(command.server.requests) == 20
    generate(*REWARD, output="unbroken.parquet")
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "unbroken.parquet").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_flat_from_10_000_to_100_000_prompts(command, tmp_path):
    """Run with `-m slow -s` to see the figures."""
    peaks = []
    for count in (10_000, 100_000):
        data = save_prompts(tmp_path / f"{count}.parquet", make_prompts(count))
        arguments = command(
            f"data.train_files={data}", *REWARD, output=f"out{count}.parquet", write=lambda _: ("w1 " * 700, "stop")
        )
        printed = subprocess.check_output([sys.executable, "-c", PREPARE_AND_PRINT_PEAK, *arguments], text=True)
        peaks.append(int(printed.split()[-1]) / 1024)
        print(f"\n{count:,} prompts: {peaks[-1]:.0f} MiB")
        assert pq.read_metadata(tmp_path / f"out{count}.parquet").num_rows == count
    assert peaks[1] < 1.05 * peaks[0]


def test_an_answer_is_stored_without_the_markup_of_its_teachers_family(generate, tmp_path):
    teacher = templates.save_model_with(tmp_path / "lanes", templates.LANES, 1, templates.LANE_STOPS)
    written = "<lane>mind<body>w1<end><start>assistant<lane>final<body>w2<done>"
    rows = generate(teacher=teacher, write=lambda _: (written, "stop"))
    assert {row["response"] for row in rows} == {"<think>\nw1\n</think>\n\nw2"}


def test_a_teacher_sees_a_rows_tools_and_first_words_unless_its_calls_would_be_none_for_the_student(
    generate, refusal, command, tmp_path
):
    begun = [templates.turn("user", "Q"), templates.turn("assistant", "The")]
    data = templates.save_rows(tmp_path / "tools.parquet", [{"prompt": begun, "tools": json.dumps(templates.TOOLS)}])
    plain = templates.save_model_with(tmp_path / "plain", templates.PLAIN, 1)
    lanes = templates.save_model_with(tmp_path / "lanes", templates.LANES, 1, templates.LANE_STOPS)
    overrides = (f"actor_rollout_ref.model.path={plain}", f"data.train_files={data}")
    (row,) = generate(*overrides, teacher=plain, write=lambda _: (" Nile", "stop"))
    read = templates.tokenizer_with(templates.PLAIN).decode(command.server.requests[-1])
    assert (read, row["response"]) == ("<start>tools:add<end><start>user:Q<end><start>assistant:The", " Nile")
    assert "would be no call in the student's" in refusal(*overrides, teacher=lanes, output="other.parquet")
