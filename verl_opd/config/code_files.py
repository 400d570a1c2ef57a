"""The files of the user's own code that a config names, and their copies in the run folder."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_opd.config.wording import as_literal
from verl_opd.objectives.slots import SLOTS
from verl_opd.paths import PACKAGE
from verl_opd.whole_file import replace_when_whole

CODE_FOLDER = "code"
_FUNCTIONS = re.compile(
    rf"{'|'.join(slot.key for slot in SLOTS)}|distillation\.teacher_models\.[^.]+\.(prompt_fn|loss_mode)"
    r"|openenv\.(action|observation)_fn|distillation\.horizon\.fn"
)
_PATHS = re.compile(r"(reward\.(custom_reward_function|reward_manager\.module)|data\.custom_cls)\.path")
_LIBRARIES = "actor_rollout_ref.model.external_lib"


def names_function(key: str) -> bool:
    return bool(_FUNCTIONS.fullmatch(key))


def names_code(key: str) -> bool:
    return names_function(key) or bool(_PATHS.fullmatch(key)) or key == _LIBRARIES


def code_files(key: str, value: Any) -> list[str]:
    """Not those of this package, whose functions change with a release and are still the same functions."""
    if key == _LIBRARIES:
        files = [_file_of_module(name) for name in ([value] if isinstance(value, str) else value)]
    elif names_function(key):
        source = str(value).rpartition(":")[0]
        files = [os.path.expanduser(source) if source.endswith(".py") else _file_of_module(source)]
    elif str(value).startswith("pkg://"):
        files = [_file_of_module(str(value).removeprefix("pkg://").replace("/", "."))]
    else:
        files = [str(value).removeprefix("file://")]
    found = (os.path.realpath(file) for file in files if file and os.path.isfile(file))
    return [file for file in found if not file.startswith(f"{PACKAGE}{os.sep}")]


def _file_of_module(name: str) -> str | None:
    with suppress(Exception):  # the guards refuse what cannot be imported
        spec = importlib.util.find_spec(name)
        return spec.origin if spec else None
    return None


def keep_copies(settings: Mapping[str, Any], folder: Path) -> list[dict[str, str]]:
    """A copy lies in a folder named for its content, so no later launch replaces it. Gives each one's key and place."""
    copies = []
    for key, value in settings.items():
        for file in map(Path, code_files(key, value) if value and names_code(key) else ()):
            content = file.read_bytes()
            copy = Path(CODE_FOLDER, hashlib.sha256(content).hexdigest()[:12], file.name)
            (folder / copy).parent.mkdir(parents=True, exist_ok=True)
            with replace_when_whole(folder / copy) as draft:
                draft.write_bytes(content)
            copies.append({"key": key, "copy": as_literal(str(copy))})
    return copies
