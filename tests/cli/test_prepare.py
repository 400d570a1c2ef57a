import os
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from verl_opd.cli.main import main

MAIN = "import sys; from verl_opd.cli.main import main; sys.exit(main())"


def test_every_file_option_together(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("q;gold;hint\nOne?;1;h\nTwo?;2;h\n;3;h\nFour?;;h\n")
    options = "--prompt q --answer gold --keep hint --template qwen_math --data-source maths --val-size 1"
    assert main(["prepare", "a.csv", "new/train.parquet", *options.split()]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        "Wrote 2 row(s) to new/train.parquet",
        "Wrote 1 row(s) to new/train.val.parquet",
        "2 of 3 have an answer.",
    ]
    assert printed.err == "Note: 1 row(s) skipped for having no prompt (first: a.csv, line 4)\n"
    (row,) = pq.read_table("new/train.val.parquet").to_pylist()
    assert (row["data_source"], row["hint"], row["prompt"][0]["role"]) == ("maths", "h", "system")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--split test", "is a single file"),
        ("--keep prompt", "would replace the prompt column"),
        ("--keep data_source --data-source x", "Drop one"),
    ],
)
def test_options_that_cannot_work(tmp_path, capsys, options, message):
    (tmp_path / "a.csv").write_text("prompt\nHi\n")
    assert main(["prepare", str(tmp_path / "a.csv"), str(tmp_path / "out.parquet"), *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", ["-1", "1.0", "2.5", "nan", "inf", "many"])
def test_a_validation_size_is_a_count_or_a_share(capsys, size):
    with pytest.raises(SystemExit):
        main(["prepare", "a.csv", "out.parquet", "--val-size", size])
    assert "neither a number of prompts" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_being_stopped_while_reading_leaves_no_file(tmp_path, stop):
    os.mkfifo(tmp_path / "a.txt")
    command = [sys.executable, "-c", MAIN, "prepare", tmp_path / "a.txt", tmp_path / "out.parquet"]
    with subprocess.Popen(command) as process, open(tmp_path / "a.txt", "w") as pipe:
        pipe.write("A prompt that is long enough to fill the pipe\n" * 20_000)
        pipe.flush()
        process.send_signal(stop)
        assert process.wait(30) in (128 + stop, -stop)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('{"prompt": "Hi"}\n{"prompt": ""}', []),
        ('{"prompt": "Hi"}\n["\\u001b[2J"]', []),
        ('{"prompt": "Hi", "\\u001b[2J\\u009b": 1}', ["--answer", "gold"]),
    ],
)
def test_escapes_in_names_and_values_do_not_reach_the_terminal(tmp_path, capsys, content, options):
    source = tmp_path / "é\x1b[2J\r.jsonl"
    source.write_text(content)
    main(["prepare", str(source), str(source.with_suffix(".parquet")), *options])
    printed = "".join(capsys.readouterr())
    assert r"é\x1b[2J\r." in printed and printed.replace("\n", "").isprintable()


def test_the_command_line_loads_no_heavy_library():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, verl_opd.cli.main; print(*sys.modules)"])
    assert not set(loaded.decode().split()) & {"datasets", "jinja2", "pyarrow", "torch", "verl"}
