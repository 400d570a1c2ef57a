"""Where a teacher can run. Other modules ask what a placement does and offers, never what it is called."""

from dataclasses import dataclass

from verl_opd.objectives.needs import Input

_FROM_A_SERVER = frozenset({Input.TEACHER_SCORES})
_FROM_THE_TRAINER = _FROM_A_SERVER | {Input.TEACHER_STATES, Input.TEACHER_ENTROPY}


@dataclass(frozen=True)
class Placement:
    name: str
    offers: frozenset[Input]
    description: str  # for the plan
    in_trainer: bool = False  # the training workers run it, and not an inference server
    in_pool: bool = False  # verl starts servers for it, on devices of their own
    is_external: bool = False  # the user serves it, so the run needs its URL and none of its weights
    is_student: bool = False  # its files are the student's


PLACEMENTS = {
    placement.name: placement
    for placement in (
        Placement("colocated", _FROM_THE_TRAINER, "{model}, on the student's devices", in_trainer=True),
        Placement("pool", _FROM_A_SERVER, "{model}, in a pool of {devices}", in_pool=True),
        Placement("url", _FROM_A_SERVER, "{model}, at {url} ({server})", is_external=True),
        Placement("self", _FROM_THE_TRAINER, "the student, {kept}", in_trainer=True, is_student=True),
    )
}


def choose_placement(name: str, has_url: bool, has_pool: bool) -> Placement:
    if name == "auto":
        name = "url" if has_url else "pool" if has_pool else "colocated"
    return PLACEMENTS[name]
