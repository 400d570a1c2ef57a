"""Looks into the pickles of a checkpoint without running them: no class or function that they name is called."""

import dataclasses
import importlib
import os
import pickle
import pickletools
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# The opcodes that are followed by a length of this many bytes, and then by that much data.
_BULK = {"FRAME": 8, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8, "BINUNICODE": 4, "BINUNICODE8": 8}
Attributes = dict[tuple[str, str], list[dict[str, Any]]]


def is_whole(path: Path) -> bool:
    """A queue's pickle may have gigabytes, so this jumps from frame to frame."""
    with open(path, "rb") as file:
        size, opcode = os.fstat(file.fileno()).st_size, None
        while file.tell() < size:
            if not (opcode := _OPCODES.get(file.read(1))):
                return False
            if width := _BULK.get(opcode.name):
                file.seek(min(size, int.from_bytes(file.read(width), "little")), os.SEEK_CUR)
            elif opcode.arg:
                opcode.arg.reader(file)
        if not opcode or opcode.name not in ("FRAME", "STOP") or file.tell() != size:
            return False
        file.seek(-1, os.SEEK_END)
        return file.read(1) == pickle.STOP


def attributes_in(file: IO[bytes]) -> Attributes:
    """Each module and name that the pickle imports, with the attributes of each of its instances."""
    found: Attributes = defaultdict(list)

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            return type("StandIn", (_StandIn,), {"instances": found[module, name]})

        def persistent_load(self, tensor: Any) -> None:
            return None

    Reader(file).load()
    return found


class _StandIn:
    instances: list[dict[str, Any]]

    def __init__(self, *arguments: Any, **options: Any) -> None: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def extend(self, items: Any) -> None: ...

    def __call__(self, *arguments: Any) -> "_StandIn":
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.instances.append(state)


def class_unknown_to_torch(shard: Path) -> str | None:
    """One of torch's classes in a file of `torch.save` that the installed torch lacks, or gives other fields."""
    with zipfile.ZipFile(shard) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            found = attributes_in(file)
    for (module, name), instances in found.items():
        if module.partition(".")[0] != "torch":
            continue
        try:
            ours = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            return f"{module}.{name}"
        # Such an object loads, and fails when it is first used.
        if dataclasses.is_dataclass(ours) and not hasattr(ours, "__setstate__"):
            needed = {field.name for field in dataclasses.fields(ours) if field.init and not hasattr(ours, field.name)}
            if any(needed - attributes.keys() for attributes in instances):
                return f"{module}.{name}"
    return None
