"""Parquet, Arrow, and the real `datasets` library on local folders."""

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_opd.data.convert import prepare
from verl_opd.data.records import Columns
from verl_opd.errors import UserError

TABLE = pa.table({"Problem": ["One?", "Two?"], "answer": ["007", "None"], "level": [1, 2]})
EXPECTED = [("One?", "007"), ("Two?", "None")]
TWO_SUBSETS = """---
configs:
- {config_name: easy, data_files: [{split: test, path: easy.parquet}]}
- {config_name: hard, data_files: [{split: test, path: hard.parquet}]}
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    # Both libraries read the variable when they are imported, which has happened by now.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def test_parquet(pairs, tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    assert pairs("a.parquet") == EXPECTED


@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_arrow_layouts(pairs, tmp_path, open_writer):
    with open_writer(tmp_path / "a.arrow", TABLE.schema) as writer:
        writer.write_table(TABLE)
    assert pairs("a.arrow") == EXPECTED


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_pointer_file_in_place_of_the_data(convert, name):
    with pytest.raises(UserError, match="Git LFS pointer"):
        convert(name, "version https://git-lfs.github.com/spec/v1\n")


def test_a_folder_gives_its_train_split_unless_told(pairs, folder):
    pq.write_table(TABLE, folder / "train.parquet")
    pq.write_table(TABLE.slice(1), folder / "test.parquet")
    assert pairs("set") == EXPECTED
    assert pairs("set", split="test") == EXPECTED[1:]
    with pytest.raises(UserError, match=r"no split named 'dev'.*train, test"):
        pairs("set", split="dev")


def test_a_subset_with_one_split(pairs, folder):
    pq.write_table(TABLE.slice(0, 1), folder / "easy.parquet")
    pq.write_table(TABLE.slice(1), folder / "hard.parquet")
    (folder / "README.md").write_text(TWO_SUBSETS)
    assert pairs("set", subset="hard") == EXPECTED[1:]
    with pytest.raises(UserError, match=r"(?s)easy.*hard.*--subset"):
        pairs("set")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", "Problem,answer\nOne?,007\nTwo?,None\n"),
        ("train.jsonl", '{"Problem": "One?", "answer": "007"}\n{"Problem": "Two?", "answer": "None"}\n'),
    ],
    ids=["csv", "jsonl"],
)
def test_answers_stay_text_in_a_data_set_of_text_files(pairs, folder, name, content):
    (folder / name).write_text(content)
    assert pairs("set") == EXPECTED


def test_values_of_mixed_types_in_a_data_set(pairs, folder):
    (folder / "train.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "One?"}], "answer": "007"}\n'
        '{"messages": [{"role": "user", "content": "Two?", "name": "me"}], "answer": 2}\n'
        '{"messages": [{"role": "user", "content": "Three?"}], "answer": "x+1"}\n'
    )
    assert pairs("set") == [("One?", "007"), ("Two?", "2"), ("Three?", "x+1")]


def test_a_folder_from_save_to_disk(pairs, folder):
    data_set = datasets.Dataset.from_dict(TABLE.to_pydict())
    datasets.DatasetDict({"aime": data_set, "amc": data_set.select([1])}).save_to_disk(folder)
    assert pairs("set", split="amc") == EXPECTED[1:]
    assert pairs("set/aime") == EXPECTED


def test_a_hub_that_cannot_be_reached(tmp_path):
    with pytest.raises(UserError, match="no file named nobody/nothing, and it could not be read from the Hugging Face"):
        prepare("nobody/nothing", tmp_path / "out.parquet", Columns())


def test_verl_s_loader_reads_the_output(convert, tmp_path):
    rows = convert("a.csv", "prompt,answer\nOne?,007\nTwo?,\n")
    assert list(datasets.load_dataset("parquet", data_files=str(tmp_path / "out.parquet"))["train"]) == rows
