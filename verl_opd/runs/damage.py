"""Tells a file of a checkpoint that is missing or cut, by the structure of its format. No weights are read."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open

from verl_opd.runs import pickles

_SMALL = 1 << 20  # up to this size, an archive's checksums are tested too


def first_damaged(files: Iterable[Path]) -> Path | None:
    """An index comes before the files that it lists, and those are checked with it."""
    for file in files:
        try:
            listed = list(_listed_in(file)) if _is_whole(file) else None
        except Exception:  # each reader has errors of its own
            listed = None
        if listed is None:
            return file
        for other, size in listed:
            if not other.is_file() or other.stat().st_size < size or first_damaged([other]):
                return other
    return None


def _is_whole(file: Path) -> bool:
    if file.suffix == ".pt":
        with zipfile.ZipFile(file) as archive:  # its index is at its end
            return file.stat().st_size > _SMALL or archive.testzip() is None
    if file.suffix == ".pkl":
        return pickles.is_whole(file)
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    if file.suffix == ".safetensors":
        safe_open(file, "np")
    return file.is_file()


def _listed_in(file: Path) -> Iterator[tuple[Path, int]]:
    """Each with the least size that it must have."""
    if file.name == ".metadata":  # of torch.distributed.checkpoint
        with open(file, "rb") as stream:
            found = pickles.attributes_in(stream)
        ends: dict[str, int] = {}
        for piece in found["torch.distributed.checkpoint.filesystem", "_StorageInfo"]:
            name = piece["relative_path"]
            ends[name] = max(ends.get(name, 0), piece["offset"] + piece["length"])
        yield from ((file.with_name(name), end) for name, end in ends.items())
    elif file.name == "model.safetensors.index.json":
        yield from ((file.with_name(name), 1) for name in set(json.loads(file.read_bytes())["weight_map"].values()))
    elif file.name == "storage_unit_info.json":  # of TransferQueue
        units = json.loads(file.read_bytes())
        yield from ((file.with_name(f"su_{unit['position']}_{unit['storage_unit_id']}.pkl"), 1) for unit in units)


def megatron_files(folder: Path) -> list[Path]:
    """Of the model, the optimizer or the random states, in either of verl's formats."""
    if (index := folder / "model.safetensors.index.json").exists():
        return [index]
    if folder.name == "huggingface":
        return sorted(folder.rglob("*.safetensors")) or [folder / "model.safetensors"]
    # Which of these there are depends on Megatron's release and its backend.
    files = [path for name in ("metadata.json", "common.pt") if (path := folder / name).exists()]
    has_shards = (folder / ".metadata").exists() or any(folder.glob("*.distcp"))
    return [*files, folder / ".metadata"] if has_shards or not files else files


def queue_files(folder: Path) -> list[Path]:
    storage = folder / "simple_storage"
    units = [storage / "storage_unit_info.json"] if storage.exists() else []
    return [folder / "metadata.json", folder / "controller_state.pkl", *units]
