import pyarrow.parquet as pq
import pytest

from verl_opd.data.convert import prepare
from verl_opd.data.records import Columns


@pytest.fixture
def convert(tmp_path):
    """Prepares a file of the given name, written first if it has content, and returns the output's rows."""

    def convert(name, content=None, *, prompt=None, answer=None, keep=(), response=None, reasoning=None, **options):
        source = tmp_path / name
        if content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        columns = Columns(prompt, answer, keep, response, reasoning)
        convert.summary = prepare(str(source), tmp_path / "out.parquet", columns, **options)
        return pq.read_table(tmp_path / "out.parquet").to_pylist()

    return convert


@pytest.fixture
def pairs(convert):
    """As `convert`, but returns each row's last message and answer."""
    return lambda *arguments, **options: [
        (row["prompt"][-1]["content"], row["reward_model"]["ground_truth"]) for row in convert(*arguments, **options)
    ]
