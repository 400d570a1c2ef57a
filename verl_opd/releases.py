"""The releases of other packages that we work on. An install with `--no-deps` skips pyproject.toml's bounds."""

import importlib.metadata
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version


@dataclass(frozen=True)
class Package:
    name: str
    bounds: str  # as in pyproject.toml
    newest_tried: str | None = None  # for those whose next release may well break a run
    pinned: str | None = None  # the release to suggest, where the newest would not suit verl
    # Its dependencies include torch's, and pip would undo the NCCL that verl's images choose.
    installs_alone: bool = False
    reinstalls: bool = False
    needed_by: str = "verl-opd"

    @property
    def installed(self) -> str | None:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return None

    def problem(self, found: str | None) -> str | None:
        """With its remedy. A package that has no release to read, such as a folder on the path, gets the benefit."""
        if (release := _release_of(found)) is None or release in SpecifierSet(self.bounds):
            return None
        return f"{self.name} {found} is installed, and {self.needed_by} needs {self.name}{self.bounds}. {self.remedy}"

    def is_newer_than_tried(self, found: str | None) -> bool:
        release = _release_of(found)
        return bool(release and self.newest_tried and release > Version(self.newest_tried))

    @property
    def remedy(self) -> str:
        # A plain `pip` may be another environment's, and one that uv has made has none.
        has_pip = Package("pip", "").installed
        command = [sys.executable, "-m", "pip", "install"] if has_pip else [*_UV_INSTALL, sys.executable]
        wanted = self.name + (f"=={self.pinned}" if self.pinned else self.bounds)
        flags = ["--no-deps"] * self.installs_alone + ["--force-reinstall"] * self.reinstalls
        return f"On each machine, run: {shlex.join([*command, *flags, wanted])}"


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """Of those that are installed. Where the path has two, it is the one that is imported."""
    # A checkout of verl on the path has no metadata of its own.
    imported = {VERL.name: getattr(sys.modules.get(VERL.name), "__version__", None)}
    return {name: version for name in names if (version := imported.get(name) or Package(name, "").installed)}


def _release_of(version: str | None) -> Version | None:
    """Images hold builds such as 2.11.0a0+cu130, which count as their release."""
    try:
        return Version(Version(version or "").base_version)
    except InvalidVersion:
        return None


_UV_INSTALL = ("uv", "pip", "install", "--no-config", "--python")  # verl's own config would override the release

# No bound, or pip would replace a checkout. `integration.contract` asks what the installed one can do.
VERL = Package("verl", "", installs_alone=True)
VERL_RELEASES = ("0.9.0", "0.9.1")  # those that we test, oldest first
TORCH = Package("torch", ">=2.11", newest_tried="2.13.0", pinned="2.11.0")
# verl rules out 5.6.0.
TRANSFORMERS = Package("transformers", ">=5.3,!=5.6.0", newest_tried="5.10.4", pinned="5.9.0")
# Before 0.1.10, it cannot save the queue of an async run.
TRANSFER_QUEUE = Package("TransferQueue", ">=0.1.10,<0.2", newest_tried="0.1.11", pinned="0.1.11", installs_alone=True)
VLLM = Package("vllm", ">=0.24", newest_tried="0.24.0", pinned="0.24.0")  # not a dependency
# verl's stable image puts 5.3.0 beside its vLLM, which then cannot be imported.
TRANSFORMERS_FOR_VLLM = replace(TRANSFORMERS, bounds=">=5.5.3", needed_by="vLLM")
# Before 0.20, it reads `all-linear` letter by letter on a mixture of experts.
PEFT = Package("peft", ">=0.20", installs_alone=True)
CHARDET = Package("chardet", ">=7.8")  # only `prepare` needs it
FOR_EVERY_LAUNCH = (
    TORCH,
    TRANSFORMERS,
    TRANSFER_QUEUE,
    Package("aiohttp", ">=3.11"),
    Package("filelock", ">=3.30"),
    Package("hydra-core", ">=1.3,<1.4"),
    Package("jinja2", ">=3.1"),
    Package("msgspec", ">=0.18"),
    Package("pyarrow", ">=19"),
    Package("pydantic", ">=2.9"),
    Package("wrapt", ">=1.16"),
)
