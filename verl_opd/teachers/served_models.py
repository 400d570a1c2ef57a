"""What a server says that it serves, and which of those models is the teacher."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from verl_opd.services.service import Transient
from verl_opd.teachers.connection import RequestRefused, TeacherConnection

# Folders that every training run has, and that therefore say nothing of which run it was.
_COMMON_FOLDER = re.compile(
    r"(huggingface|hf|actor|policy|models?|weights|merged|final|best|last|latest|main|outputs?|exports?|saved?|adapter"
    r"|lora|snapshots|checkpoints?|ckpts?|global|steps?|iter(ation)?|epoch|v|[\d._-])*",
    re.IGNORECASE,
)
_ON_THE_HUB = re.compile(r"[\w-][\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ServedModel:
    id: str
    root: str | None = None  # where its weights are, on the server's machine
    parent: str | None = None  # of a LoRA adapter
    max_model_len: int | None = None
    owned_by: str | None = None


class _Listing(msgspec.Struct):
    data: list[ServedModel]


async def list_models(connection: TeacherConnection) -> tuple[str, list[ServedModel]]:
    """The kind of server, and its models."""
    models = []
    with suppress(msgspec.DecodeError):
        models = msgspec.json.decode(await connection.send("/v1/models"), type=_Listing, strict=False).data
    if not models:
        raise Transient("/v1/models lists no model. The url must be that of a vLLM or SGLang server")
    # The card of an adapter gives no context length.
    lengths = {model.id: model.max_model_len for model in models}
    models = [replace(each, max_model_len=each.max_model_len or lengths.get(each.parent or "")) for each in models]
    if models[0].owned_by == "vllm":
        return "vllm", models
    if weights := await _sglang_weights(connection):
        return "sglang", [replace(models[0], root=weights), *models[1:]]
    return "sglang" if models[0].owned_by == "sglang" else "vllm", models


async def _sglang_weights(connection: TeacherConnection) -> str | None:
    """Only SGLang has these endpoints, and only there does it reveal the weights behind --served-model-name."""
    for path in ("/model_info", "/get_model_info"):
        with suppress(RequestRefused, msgspec.DecodeError, KeyError):
            return str(msgspec.json.decode(await connection.send(path), type=dict[str, Any])["model_path"])
    return None


def find_model(models: list[ServedModel], model_path: str) -> ServedModel | None:
    """The same weights have different paths on different machines, so the comparison loosens step by step."""
    for is_same in (is_same_path, _may_be_a_copy):
        for field in ("id", "root"):
            for model in models:
                if (name := getattr(model, field)) and is_same(name, model_path):
                    return model
    return None


def is_same_path(served: str, model_path: str) -> bool:
    return _hub_name(served) in (_hub_name(model_path), os.path.abspath(model_path), os.path.realpath(model_path))


def is_same_name(served: str, model_path: str) -> bool:
    """Whether they agree from the last folder with a name of its own to the end."""
    return _bare_name(served) == _bare_name(model_path)


def _may_be_a_copy(served: str, model_path: str) -> bool:
    are_both_here = os.path.isabs(served) and os.path.isdir(served) and os.path.isdir(model_path)
    have_owners = all(
        _ON_THE_HUB.fullmatch(_hub_name(each)) and not os.path.isdir(each) for each in (served, model_path)
    )
    return is_same_name(served, model_path) and not (are_both_here or have_owners)


def _hub_name(path: str) -> str:
    """`org/name` for a folder inside the hub cache's `models--org--name`; any other path, normalized."""
    for part in path.split("/"):
        if part.startswith("models--"):
            return part.removeprefix("models--").replace("--", "/", 1)
    return os.path.normpath(path)


def _bare_name(path: str) -> list[str]:
    parts = _hub_name(path).split("/")
    start = max((place for place, part in enumerate(parts) if not _COMMON_FOLDER.fullmatch(part)), default=0)
    return parts[start:]
