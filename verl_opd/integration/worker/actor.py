"""Our calls on verl's actor worker. Each goes on to the `WorkerState`, and to verl's own method where there is one."""

import copy
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.protocol import DataProto
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils
from verl.workers.engine_workers import TrainingWorker

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.dispatch import ON_ACTOR_RANKS, ON_ACTOR_RANKS_WITH_IDS, with_row_ids
from verl_opd.integration.worker.parcels import Shipment
from verl_opd.integration.worker.report import RankReport
from verl_opd.integration.worker.state import WorkerState, building_models
from verl_opd.integration.worker.student import StudentWorker
from verl_opd.selftest.evidence import Rank
from verl_opd.training.host import UpdateInfo

UPDATE_INFO = "opd_update_info"
ONLY_COMPARED = "opd_only_compared"  # no update follows, as in validation


def worker_class(verls_class: type, spec: RunSpec) -> type:
    """The class carries the spec, since verl hands a worker only part of the config."""
    return type("ActorWorker", (ActorWorker, verls_class), {"spec": spec})


class ActorWorker:
    """Only forwards. `worker_class` puts it over whichever of verl's workers the trainer has chosen."""

    spec: RunSpec
    opd: WorkerState
    actor_worker_cls = StudentWorker
    # verl's own
    config: DictConfig
    distillation_config: DictConfig
    actor: TrainingWorker | None
    ref: TrainingWorker | None

    def _verls(self) -> Any:
        return super()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        config = copy.deepcopy(self.config)  # verl renames keys of `ref` as it builds the reference model
        with building_models(self.spec, config):
            self._verls().init_model()
            self.opd = WorkerState(self.spec, config, self.distillation_config, self.actor, self.ref)

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="ref"))
    def compute_ref_log_prob(self, data: TensorDict) -> TensorDict:
        self.opd.reference.select(self.opd.log_prob_pass(is_reference=True), data)
        return self._verls().compute_ref_log_prob(data)

    @register(dispatch_mode=ON_ACTOR_RANKS)
    def compute_log_prob(self, data: TensorDict) -> TensorDict:
        is_reference = tensordict_utils.get(data, "no_lora_adapter", default=False)
        self.opd.learner.student.select(self.opd.log_prob_pass(is_reference), data)
        return self._verls().compute_log_prob(data)

    @register(dispatch_mode=ON_ACTOR_RANKS_WITH_IDS)
    def find_top_k(self, data: TensorDict, ids: DataProto | None = None) -> TensorDict | None:
        return self.opd.learner.find_top_k(with_row_ids(data, ids))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def receive_shipments(self, shipments: dict[int, Shipment]) -> None:
        self.opd.learner.deliveries.receive(shipments)

    @register(dispatch_mode=ON_ACTOR_RANKS_WITH_IDS)
    def score_with_teachers(self, data: TensorDict, ids: DataProto | None = None) -> TensorDict:
        is_trained_on = not tensordict_utils.get(data, ONLY_COMPARED, default=False)
        self.opd.learner.score(with_row_ids(data, ids), is_trained_on)
        return TensorDict()

    @register(dispatch_mode=ON_ACTOR_RANKS_WITH_IDS)
    def compare_with_teachers(self, data: TensorDict, ids: DataProto | None = None) -> TensorDict:
        self.opd.learner.compare(with_row_ids(data, ids))
        return TensorDict()

    @register(dispatch_mode=ON_ACTOR_RANKS_WITH_IDS)
    def gather_fields(self, data: TensorDict, ids: DataProto | None = None) -> TensorDict:
        update = tensordict_utils.pop(data, UPDATE_INFO, default=UpdateInfo())
        self.opd.learner.gather_fields(with_row_ids(data, ids), update)
        return TensorDict()

    @register(dispatch_mode=ON_ACTOR_RANKS_WITH_IDS)
    def update_actor(self, data: TensorDict, ids: DataProto | None = None) -> TensorDict:
        update = tensordict_utils.pop(data, UPDATE_INFO, default=UpdateInfo())
        return self.opd.learner.update(with_row_ids(data, ids), update, self._verls().update_actor)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def take_report(self) -> RankReport | None:
        return self.opd.learner.take_report()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def examine_rank(self) -> Rank:
        return self.opd.learner.examine()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        with self.opd.learner.saving(local_path):
            self._verls().save_checkpoint(local_path, *arguments, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        with self.opd.learner.loading(local_path):
            self._verls().load_checkpoint(local_path, *arguments, **options)
