import errno
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_opd.data import spool
from verl_opd.data.convert import prepare
from verl_opd.data.records import Columns
from verl_opd.errors import UserError

HUNDRED_PROMPTS = "".join(f"Prompt {number}\n" for number in range(100))


def indices(rows):
    return [row["extra_info"]["index"] for row in rows]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("val_size", "count"), [(10, 10), (0.25, 25), (0.001, 1), (99, 99)])
def test_each_row_goes_to_exactly_one_split(convert, tmp_path, val_size, count):
    train = indices(convert("a.txt", HUNDRED_PROMPTS, val_size=val_size))
    validation = indices(pq.read_table(tmp_path / "out.val.parquet").to_pylist())
    assert len(validation) == count
    assert sorted(train + validation) == list(range(100))


@pytest.mark.parametrize("batch_rows", [7, 1000])
def test_the_split_is_the_same_every_time(convert, tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(spool, "_BATCH_ROWS", batch_rows)
    convert("a.txt", HUNDRED_PROMPTS, val_size=4)
    assert indices(pq.read_table(tmp_path / "out.val.parquet").to_pylist()) == [35, 40, 97, 99]


@pytest.mark.parametrize(("val_size", "count"), [(10, 10), (0.5, 20)])
def test_copies_of_a_prompt_stay_on_one_side(convert, tmp_path, monkeypatch, val_size, count):
    monkeypatch.setattr(spool, "_BATCH_ROWS", 7)
    spellings = ["Prompt {}", "Prompt {}", "PROMPT {}", "prompt \n\t{}", "Prompt\xa0{}"]
    numbers = [(copy, number) for copy in range(5) for number in range(40) if copy <= number % 5]
    rows = [{"prompt": spellings[copy].format(number), "id": f"{copy} {number}"} for copy, number in numbers]
    train = convert("a.json", json.dumps(rows), val_size=val_size, keep=("id",))
    validation = pq.read_table(tmp_path / "out.val.parquet").to_pylist()
    trained, held_out = ({row["id"].split()[1] for row in side} for side in (train, validation))
    assert not trained & held_out and len(held_out) == count
    assert sorted(indices(train + validation)) == list(range(120))
    assert list(convert.summary.rows.values()) == [len(train), len(validation)]
    assert f"120 rows hold 40 distinct prompts; {count} of those" in convert.summary.notes[-1]


@pytest.mark.parametrize(
    ("column", "value"), [("images", lambda n: [{"bytes": bytes([n])}]), ("reset", lambda n: {"seed": n})]
)
def test_one_text_with_other_pictures_or_seeds_is_other_prompts(convert, tmp_path, column, value):
    rows = [{"prompt": "<image> Go.", column: value(number % 10)} for number in range(20)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert len(convert("a.parquet", val_size=1, keep=(column,))) == 18
    first, second = pq.read_table(tmp_path / "out.val.parquet")[column].to_pylist()
    assert first == second


def test_a_split_must_leave_something_to_train_on(convert):
    with pytest.raises(UserError, match="100 of 100 distinct prompt"):
        convert("a.txt", HUNDRED_PROMPTS, val_size=100)


def test_a_validation_file_left_from_before_is_not_trained_on(convert):
    convert("a.txt", HUNDRED_PROMPTS, val_size=4)
    with pytest.raises(UserError, match=r"is also in .*out\.val\.parquet.* Give --val-size again"):
        convert("a.txt")
    assert len(convert("b.txt", "Another question?\n")) == 1


def test_a_full_disk_leaves_the_earlier_files_as_they_were(convert, tmp_path, monkeypatch):
    convert("a.txt", HUNDRED_PROMPTS, val_size=4)
    before = contents(tmp_path)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail)
    with pytest.raises(UserError, match="No space left"):
        convert("a.txt", val_size=8)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("a.txt", "theirs.parquet", "was not written by `verl-opd prepare`"),
        ("theirs.parquet", "theirs.parquet", "both the input and an output"),
        ("theirs.parquet", "a.txt", r"must end in \.parquet"),
        ("a.txt", "a.txt/out.parquet", "Cannot write"),
    ],
)
def test_the_user_s_own_files_are_never_replaced(tmp_path, source, output, message):
    (tmp_path / "a.txt").write_text("Hi")
    pq.write_table(pa.table({"prompt": ["Hi"]}), tmp_path / "theirs.parquet")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        prepare(str(tmp_path / source), tmp_path / output, Columns())
    assert contents(tmp_path) == before
