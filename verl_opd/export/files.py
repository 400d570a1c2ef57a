"""The files beside the weights: the configs, the tokenizer, the processor and a model's own code."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError, first_line
from verl_opd.export.choice import SavedStudent
from verl_opd.export.original import Original
from verl_opd.export.privacy import Privacy
from verl_opd.models.weights import find_file

_NOT_COPIED = re.compile(r"(.*/)?(\.|__pycache__|(lora_)?adapter/).*|.*\.(safetensors|bin|pt|distcp|md|index\.json)")
# transformers stores the arguments with which it was asked to load.
_OF_THE_LOADING = re.compile(
    r"(?i).*name_or_path|is_local|local_files_only|cache_dir|proxies|\w+_file"
    r"|token|(.*[_-])?(secret|password|credentials?|authorization|(api|access)[_-]?key|(auth|access|api|hf)_token)"
)
_OF_TOKENS = re.compile(r"(?i).*(token|tokens|tokens_decoder|template)")


def copy_files(saved: SavedStudent, draft: Path, privacy: Privacy) -> None:
    for file in saved.snapshot.files:
        name = file.relative_to(saved.folder)
        if _NOT_COPIED.fullmatch(name.as_posix()):
            continue
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if file.name.endswith("config.json"):
            write_json(draft / name, _public(read_json(file), privacy))
        else:
            shutil.copyfile(file, draft / name)
    for needed in ("config.json", "tokenizer_config.json"):
        if not (draft / needed).exists():
            raise UserError(f"{saved.folder} has no {needed}. Restore it, or choose another --step.")


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Restore it, or choose another --step.") from None


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _public(value: Any, privacy: Privacy) -> Any:
    if isinstance(value, dict):
        return {
            key: each if _OF_TOKENS.fullmatch(key) else _public(each, privacy)
            for key, each in value.items()
            if not (_OF_THE_LOADING.fullmatch(key) and isinstance(each, str | bool | None))
        }
    if isinstance(value, list):
        return [_public(each, privacy) for each in value]
    if isinstance(value, str) and os.path.isabs(value) and value.count("/") > 1:
        return value.rpartition("--")[2] if "--" in value and "/" not in value.rpartition("--")[2] else Path(value).name
    return privacy.text(value) if isinstance(value, str) and privacy.leak_in(value) else value


def settle_code(draft: Path, original: Original, trust_remote_code: bool) -> None:
    """The student keeps the code that it was trained with. On Megatron, verl saves only that of the config."""
    from transformers.dynamic_module_utils import get_relative_imports

    missing: list[str] = []
    for file in draft.glob("*config.json"):
        content = read_json(file)
        if trust_remote_code:
            missing += _modules_in(content.get("auto_map") or {})
        elif content.pop("auto_map", None):
            write_json(file, content)
    for file in [] if trust_remote_code else list(draft.glob("*.py")):
        file.unlink()
    while missing:
        file = draft / f"{missing.pop()}.py"
        if file.exists():
            continue
        with suppress(OSError, ValueError):
            shutil.copyfile(find_file(original.config_location, file.name, download=True) or "", file)
        if not file.exists():
            raise UserError(
                f"The model's own code needs {file.name}, which is neither in the checkpoint nor in "
                f"{original.config_location}. Pass --base with the model that the run started from."
            )
        missing += get_relative_imports(file)


def _modules_in(auto_map: Any) -> Iterator[str]:
    """Not those of another repository, which transformers fetches by itself."""
    for named in auto_map.values() if isinstance(auto_map, dict) else auto_map:
        for each in named if isinstance(named, list) else [named]:
            if found := re.fullmatch(r"(\w+)\.\w+", each or ""):
                yield found[1]


def require_no_leak(draft: Path, saved: SavedStudent, privacy: Privacy) -> None:
    """A template or code cannot be changed behind the user's back. A vocabulary holds any text, and is not searched."""
    for pattern in ("*config.json", "chat_template.json", "*.jinja", "*.py"):
        for file in draft.rglob(pattern):
            if leak := privacy.leak_in(file.read_text(encoding="utf-8", errors="replace")):
                name = file.relative_to(draft)
                raise UserError(f"The student's {name} holds {leak}. Take that out of {saved.folder / name} first.")
