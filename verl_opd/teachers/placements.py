"""Where a teacher can run. Other modules ask what a placement does and offers, never what it is called."""

from dataclasses import dataclass

from verl_opd.objectives.needs import Input

_FROM_A_SERVER = frozenset({Input.TEACHER_SCORES, Input.TEACHER_AT_CHOSEN_IDS})
_FROM_AN_ENGINE = _FROM_A_SERVER | {Input.TEACHER_STATES, Input.TEACHER_ENTROPY}


@dataclass(frozen=True)
class Placement:
    name: str
    offers: frozenset[Input]
    description: str  # for the plan
    on_engine: bool = False  # one of verl's training engines runs it, and not an inference server
    is_dedicated: bool = False  # that engine has devices of its own
    in_pool: bool = False  # verl starts servers for it, on devices of their own
    is_external: bool = False  # the user serves it, so the run needs its URL and none of its weights
    is_student: bool = False  # its files are the student's

    @property
    def beside_student(self) -> bool:
        return self.on_engine and not self.is_dedicated

    @property
    def has_devices(self) -> bool:
        """Those that `distillation.nnodes` and `.n_gpus_per_node` name."""
        return self.in_pool or self.is_dedicated


PLACEMENTS = {
    placement.name: placement
    for placement in (
        Placement("colocated", _FROM_AN_ENGINE, "{model}, on the student's devices", on_engine=True),
        Placement("dedicated", _FROM_AN_ENGINE, "{model}, on {devices} of its own", on_engine=True, is_dedicated=True),
        Placement("pool", _FROM_A_SERVER, "{model}, in a pool of {devices}", in_pool=True),
        Placement("url", _FROM_A_SERVER, "{model}, at {url} ({server})", is_external=True),
        Placement("self", _FROM_AN_ENGINE, "the student, {kept}", on_engine=True, is_student=True),
    )
}


def choose_placement(name: str, has_url: bool, has_pool: bool) -> Placement:
    if name == "auto":
        name = "url" if has_url else "pool" if has_pool else "colocated"
    return PLACEMENTS[name]
