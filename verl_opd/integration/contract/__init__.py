"""What we lean on in verl, and whether the installed one has it. `seams` lists it all."""

import functools
import gc
import importlib.util
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig
from packaging.version import InvalidVersion, Version

from verl_opd.errors import UserError, printable
from verl_opd.integration.contract.clauses import ON_CPU, ON_TRANSFORMERS, Clause, Runs
from verl_opd.integration.contract.seams import CLAUSES
from verl_opd.integration.contract.source import Tree
from verl_opd.integration.contract.trees import TESTED, digest_of, version_of
from verl_opd.releases import VERL, VERL_RELEASES

_MOST_NAMED = 8
_PLUGIN = "verl_opd.integration.plugin"


class Contract:
    """Each clause is checked once, when a run first needs it."""

    def __init__(self, root: Path, clauses: Sequence[Clause] = CLAUSES) -> None:
        self._root, self._clauses = root, clauses
        self._breaches: dict[int, list[str]] = {}

    def refusal_of(self, config: DictConfig) -> str | None:
        kinds = dict.fromkeys(clause.needed_by for clause in self._clauses)
        return self.refusal_for([runs for runs in kinds if runs is None or runs.include(config)])

    def refusal_for(self, kinds: Collection[Runs | None]) -> str | None:
        """With None among them for what every launch needs."""
        needed = {number: clause for number, clause in enumerate(self._clauses) if clause.needed_by in kinds}
        if unchecked := {number: clause for number, clause in needed.items() if number not in self._breaches}:
            self._breaches |= _breaches_of(unchecked, Tree(self._root))
        lines, releases = [], []
        for number, clause in needed.items():
            why = f"; {clause.needed_by.name} needs it" if clause.needed_by else ""
            lines += [f"{breach}{why}." for breach in self._breaches[number]]
            releases += [clause.since] if clause.since and self._breaches[number] else []
        if not (lines := list(dict.fromkeys(lines))):
            return None
        if len(lines) > _MOST_NAMED + 1:
            lines[_MOST_NAMED:] = [f"{len(lines) - _MOST_NAMED} more are missing or have changed."]
        return "\n  ".join([f"{self._name} lacks what verl-opd needs:", *lines, self._remedy(releases)])

    @functools.cached_property
    def untested(self) -> str | None:
        """Its name in the plan, unless it is a tree that we have tested."""
        return (
            None if digest_of(self._root) in TESTED else f"{self._name} (its files differ from each tree that we test)"
        )

    @property
    def _name(self) -> str:
        return printable(f"verl {version_of(self._root)} in {self._root}")

    def _remedy(self, needed_releases: list[str]) -> str:
        version = version_of(self._root)
        try:
            lowest = max(map(Version, [version, *needed_releases]))
        except InvalidVersion:
            lowest = Version(VERL_RELEASES[-1])
        nearest = next((each for each in VERL_RELEASES if Version(each) >= lowest), VERL_RELEASES[-1])
        # pip would leave an edited copy of that release as it is.
        command = replace(VERL, pinned=nearest, reinstalls=VERL.installed == nearest).remedy
        is_on_path = not {"site-packages", "dist-packages"} & set(self._root.parts)
        first = f" Keep {printable(self._root.parent)} off Python's path." if is_on_path else ""
        return f"The nearest version that works is verl {nearest}, as released.{first} {command}"


def _breaches_of(clauses: dict[int, Clause], tree: Tree) -> dict[int, list[str]]:
    """The many nodes of the syntax trees would set off collections of all that torch has loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return {
            number: [breach for seam in clause.seams if (breach := seam.breach(tree))]
            for number, clause in clauses.items()
        }
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def installed_contract() -> Contract:
    spec = importlib.util.find_spec("verl")
    assert spec and spec.origin  # this package has imported it
    return Contract(Path(spec.origin).parent)


def require_contract(has_preset: bool = True) -> None:
    """Before a launch is composed, and before any import that a missing seam would break.

    Without a preset, it is for `hardware=cpu`. The guards later check the seams that only some runs need.
    """
    refusal = installed_contract().refusal_for([None] if has_preset else [ON_CPU, ON_TRANSFORMERS])
    if not refusal and _PLUGIN not in sys.modules:
        refusal = (
            "verl has not loaded the plugin, so it would ignore the preset. Install verl-opd with pip, and unset "
            "VERL_USE_EXTERNAL_PLUGINS or add verl_opd to it."
        )
    if refusal:
        raise UserError(f"verl-opd refuses this run:\n- {refusal}")


def exit_unless_contract_holds(has_preset: bool = True) -> None:
    """For `main_ppo`, where Hydra would wrap any other error in a traceback."""
    try:
        require_contract(has_preset)
    except UserError as error:
        raise SystemExit(str(error)) from None
