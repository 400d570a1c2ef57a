"""The selftest's lines, fit to paste into a bug report."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from verl_opd.config.wording import shown
from verl_opd.errors import printable
from verl_opd.secrecy import hide_secrets
from verl_opd.selftest.checks import Check
from verl_opd.selftest.evidence import Rank
from verl_opd.selftest.settings import Setup

HEADING = f"{'':8}{'check':18}{'error':>8}{'tolerance':>11}"


def lines_of_setup(setup: Setup) -> Iterator[str]:
    config = setup.config
    section, devices = config.actor_rollout_ref, f"{config.trainer.nnodes} × {config.trainer.n_gpus_per_node}"
    student = f"{'a tied' if setup.is_tied else 'an untied'} student{' with LoRA' if setup.adapter_rank else ''}"
    engines = f"{section.actor.strategy} on {devices} devices, and {section.rollout.name} rollouts"
    yield f"verl-opd selftest: {student}, {engines}"
    if setup.taken:
        yield _wrapped("Taken", [f"{key}={shown(value)}" for key, value in hide_secrets(setup.taken).items()])
    if setup.left_out:
        yield _wrapped("Not used", setup.left_out)


def line_of(check: Check) -> str:
    if check.error is None:
        return f"{'skipped':8}{check.name:18}{'':21}{check.about}"
    verdict = "FAILED" if check.has_failed else "ok"
    return f"{verdict:8}{check.name:18}{check.error:8.1e}{check.tolerance:11.1e}  {check.about}"


def lines_of_machines(ranks: Sequence[Rank], versions_here: dict[str, str]) -> Iterator[str]:
    """Nodes that differ in a release each get a line."""
    hosts_of: dict[str, set[str]] = {}
    for host, versions in (("this machine", versions_here), *((rank.host, rank.versions) for rank in ranks)):
        hosts_of.setdefault(", ".join(map(" ".join, versions.items())), set()).add(host)
    for releases, hosts in hosts_of.items():
        yield _wrapped("Versions" if len(hosts_of) == 1 else f"Versions on {', '.join(sorted(hosts))}", [releases])
    for (host, device, dtype), count in Counter((rank.host, rank.device, rank.dtype) for rank in ranks).items():
        yield f"Devices: {count} × {device} on {host}, training in {dtype}"


def _wrapped(label: str, words: Sequence[str]) -> str:
    text = printable(f"{label}: {' '.join(words)}")
    return textwrap.fill(text, 120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
