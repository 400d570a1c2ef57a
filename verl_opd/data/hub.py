"""Reads a data set from the Hugging Face Hub, or from a folder in one of the layouts of `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from verl_opd.data.arrow_file import BATCH_ROWS, read_batches
from verl_opd.data.records import Columns, Record
from verl_opd.errors import UserError


def read_data_set(source: str, columns: Columns, split: str | None, subset: str | None) -> Iterator[Record]:
    try:
        data_set = _load(source, split, subset)
        # As Arrow, images stay encoded and only the wanted columns become Python objects.
        yield from read_batches(data_set.with_format("arrow").iter(BATCH_ROWS), columns, source)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every format and network library under it
        cause = " ".join(str(error).split()).rstrip(".")
        if Path(source).is_dir():
            raise UserError(
                f"Cannot read the folder {source} as a data set: {cause}. "
                "Choose a configuration with --subset if it has several, or name one file in it."
            ) from error
        raise UserError(
            f"There is no file named {source}, and it could not be read from the Hugging Face Hub: {cause}. "
            "Check the name, --subset and your connection. For a gated or private data set, run `hf auth login`."
        ) from error


def _load(source: str, split: str | None, subset: str | None) -> Any:
    if any((Path(source) / name).is_file() for name in ("dataset_dict.json", "state.json")):
        return _load_saved(source, split, subset)
    builder = datasets.load_dataset_builder(source, subset)
    splits = builder.as_streaming_dataset()
    split = _chosen_split(list(splits), split, source)
    if builder.name != "csv":
        return splits[split]
    # Left to guess types, the CSV loader turns the answer 007 into 7, and None into a missing value.
    text = datasets.Features({name: datasets.Value("string") for name in next(iter(splits[split]), {})})
    return datasets.load_dataset(source, subset, split=split, streaming=True, features=text, keep_default_na=False)


def _load_saved(source: str, split: str | None, subset: str | None) -> Any:
    """A folder written by `save_to_disk`, which `load_dataset` does not read."""
    if subset is not None:
        raise UserError(f"{source} was written by save_to_disk and has no subsets. Drop --subset.")
    saved = datasets.load_from_disk(source)
    if isinstance(saved, datasets.DatasetDict):
        return saved[_chosen_split(list(saved), split, source)]
    if split is not None:
        raise UserError(f"{source} holds a single split. Drop --split.")
    return saved


def _chosen_split(available: list[str], split: str | None, source: str) -> str:
    if split is None:
        split = available[0] if len(available) == 1 else "train"
    if split not in available:
        raise UserError(f"{source} has no split named {split!r}. Choose with --split: {', '.join(available)}.")
    return split
