"""A comparison with the teachers that also takes each one's divergence, and watches the user's functions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from verl_opd.config.spec import RunSpec
from verl_opd.core.comparison import DivergenceChoice
from verl_opd.core.divergences import as_kl_blend
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.registered_loss import per_token_registered_loss
from verl_opd.integration.worker.token_passes import Choice, ComparisonPass
from verl_opd.objectives.fields import BATCH_SCOPE
from verl_opd.objectives.needs import Input
from verl_opd.objectives.slots import DIVERGENCE, NamedFunction, Slot
from verl_opd.objectives.watched import WatchedFunction
from verl_opd.training.host import UpdateInfo
from verl_opd.training.scores import ScoreTable


class ObjectivePass(ComparisonPass):
    def __init__(
        self,
        spec: RunSpec,
        actor_config: Any,
        distillation_config: Any,
        update: UpdateInfo,
        table: ScoreTable,
        by_bytes: Mapping[int, ByteTeacher],
    ) -> None:
        self.actor_config, self.distillation_config, self.update = actor_config, distillation_config, update
        self.watched = _watched_functions(spec)
        with_distribution = spec.objective.need_of(Input.STUDENT_TOP_K) is not None
        super().__init__(spec, table, by_bytes, self._choices_of(spec), with_distribution)

    def _choices_of(self, spec: RunSpec) -> dict[int, Choice]:
        """Teachers with one divergence get one object, so that their rows share a call of the head."""
        objective, divergence = spec.objective, spec.objective.divergence
        teachers = {index: each for index, each in enumerate(spec.teachers) if objective.has_divergence_to(each)}
        if not divergence:
            return dict.fromkeys(teachers, objective.truncated_kl)
        by_slot = {
            each.slot: DivergenceChoice(self._bound(each), divergence.support, divergence.tail)
            for each in objective.divergences
        }
        return {index: by_slot[divergence.function_of(teacher).slot] for index, teacher in teachers.items()}

    def _bound(self, function: NamedFunction) -> Any:
        if not (watched := self.watched.get(function.slot)):
            return function.load()
        return partial(watched.of_distributions, schedule=[self.update.schedule[name] for name in function.fields])

    def fault(self) -> str | None:
        """What has gone wrong in a user's function on this rank."""
        return next(filter(None, (function.fault() for function in self.watched.values())), None)


def _watched_functions(spec: RunSpec) -> dict[Slot, WatchedFunction]:
    """All that a rank calls, but the divergences with a gradient derived by hand, which the heads get as they are."""
    objective = spec.objective
    loaded = [(named, named.load()) for named in objective.functions if named.scope != BATCH_SCOPE]
    watched = {named.slot: WatchedFunction(str(named), each) for named, each in loaded if not as_kl_blend(each)}
    if objective.registered_loss:
        watched[DIVERGENCE] = WatchedFunction(f"{DIVERGENCE.key}={objective.loss_mode}", per_token_registered_loss)
    return watched
