"""Keeps keys, servers' addresses and this machine's paths out of what is published."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from verl_opd.config.changes import keys_under, settings_of
from verl_opd.config.code_files import names_code
from verl_opd.secrecy import HIDDEN, hide_in_text

_NAMES_FILES = re.compile(r".*(path|_dir|_files?|\.tokenizer|served_model_name)")
_NAMES_MODELS = re.compile(r".*(model\.path|(model|tokenizer|hf_config|adapter)_path|served_model_name)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_HUBS_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?")
_CHECKPOINT = re.compile(r".*?([^/]*)/global_step_(\d+)(/actor(/.*)?)?/?")
_URL = re.compile(r"(?i)\b(?!pkg://)[a-z][a-z0-9+]*://[^\s\"'<>]+")
_URL_WITH_SECRET = re.compile(r"(?i)://([^/@\s\"']+@|[^\s\"']*[?&][\w-]*(key|token|secret|sig|signature|password)=)")
# Not the slash of "</think>", "a/b" or "/no_think".
_PATH = re.compile(r"(?<![\w<)\]}/])(~\w*|\.\.?|/[\w.@+-]+)/[^\s\"'<>,;)\]}]+")
_KEY = re.compile(r"\b(hf_\w{30,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA\w{16}|Bearer\s+[\w.~+/=-]{16,})")
_MAY_BE_SECRET = re.compile(r"(?i)key|token|secret|pass|auth|credential|header|cookie")
# Keys that the user adds hold anything. Only those that say how the student was trained are shown.
_OPEN_GROUPS = keys_under(
    r".*\.(options|override_config|override_transformer_config|(apply_)?chat_template_kwargs|mm_processor_kwargs)"
)
_METRIC = re.compile(r"(val-\w+/)(.+)(/[^/]+/[^/]+)")


def hub_name(location: Any) -> str | None:
    """A launch stores the path of a local model as an absolute one."""
    if found := _IN_HUBS_CACHE.fullmatch(str(location)):
        return f"{found[1]}/{found[2]}"
    return location if _HUB_NAME.fullmatch(str(location)) and not os.path.exists(location) else None


def file_name(path: str) -> str:
    if _URL.match(path) and not path.startswith("file://"):
        return HIDDEN
    if found := _CHECKPOINT.fullmatch(path):
        return f"{found[1]}-step-{found[2]}"
    return path if path.startswith("pkg://") else Path(path).name


class Privacy:
    def __init__(self, configs: list[dict[str, Any]], folders: list[Path]) -> None:
        """`configs` are the run's, and `folders` those that the export reads and writes."""
        settings = [pair for config in configs for pair in settings_of(config)]
        paths = [text for key, value in settings if _NAMES_FILES.fullmatch(key) for text in _texts_in(value)]
        paths += [str(each) for folder in (*folders, Path.home()) for each in (folder.absolute(), folder.resolve())]
        places = {each for path in paths if os.path.isabs(path) for each in (Path(path), *Path(path).parents)}
        # One name alone, as in "/data", stands in many a text.
        known = sorted((str(place) for place in places if len(place.parts) > 2), key=len, reverse=True)
        self._known_path = re.compile("|".join(rf"(?<![\w.]){re.escape(path)}(?![\w-])" for path in known) or "$^")

    def leak_in(self, text: str) -> str | None:
        """For files that must stay as they are, so only what is surely private counts."""
        if found := self._known_path.search(text):
            return f"the local path {found[0]}"
        has_key = _KEY.search(text) or _URL_WITH_SECRET.search(text) or hide_in_text(text, {}) != text
        return "a key or a password" if has_key else None

    def text(self, text: str) -> str:
        text = _KEY.sub(HIDDEN, hide_in_text(_URL.sub(HIDDEN, text.replace(f"://{HIDDEN}@", "://")), {}))
        # A known path may have spaces in it.
        return _PATH.sub(HIDDEN, self._known_path.sub("/known/path", text))

    def key(self, key: str) -> str:
        """An option may be named after a file, as a weight for each data source is."""
        return self.text(re.sub(r"(^|(?<=\.))[~/].*/", "", key))

    def metric(self, name: str) -> str:
        found = _METRIC.fullmatch(name)
        return f"{found[1]}{self.source(found[2])}{found[3]}" if found else self.text(name)

    def source(self, name: str) -> str:
        """A data source is often named after its file."""
        return self.text(name if _HUB_NAME.fullmatch(name) else file_name(name) if "/" in name else name)

    def setting(self, key: str, value: Any, is_declared: bool = True) -> Any:
        if isinstance(value, list):
            return [self.setting(key, each, is_declared) for each in value]
        if isinstance(value, Mapping):
            return {self.key(name): self.setting(f"{key}.{name}", each, False) for name, each in value.items()}
        if not isinstance(value, str) or not value:
            return value
        name = key.rpartition(".")[2]
        if key.endswith(".url") or not (
            is_declared or (_OPEN_GROUPS.fullmatch(key) and not _MAY_BE_SECRET.search(name))
        ):
            return HIDDEN
        if _NAMES_MODELS.fullmatch(key):
            return self.text(hub_name(value) or file_name(value))
        if _NAMES_FILES.fullmatch(key) or names_code(key):
            return self.text(file_name(value))
        return self.metric(value) if name == "metric" else self.source(value) if name == "key" else self.text(value)


def _texts_in(value: Any) -> Iterator[str]:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str):
            yield each.removeprefix("file://")
