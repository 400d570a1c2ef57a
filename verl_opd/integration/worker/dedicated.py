"""The worker that holds the dedicated teachers, one on each of their devices."""

from contextlib import ExitStack

import torch.distributed.fsdp
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.base.worker import Worker
from verl.utils import tensordict_utils
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.config.dedicated import section_for
from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.batch_layout import ROW_ID
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.repairs.engines import building_engines
from verl_opd.integration.replacing import replaced
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.integration.worker.parcels import Sender, Shipment
from verl_opd.integration.worker.state import prepare_process
from verl_opd.training.scores import RowId


class DedicatedWorker(Worker):
    def __init__(self, spec: RunSpec, config: DictConfig) -> None:
        """`config` is `actor_rollout_ref`."""
        super().__init__()
        self._spec, self._config = spec, config
        self._teachers: dict[int, LocalTeacher] = {}
        self._senders: dict[int, Sender] = {}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> int:
        """Gives its data-parallel rank."""
        prepare_process(self._spec)
        with building_engines(), _staying_on_the_device(self._config):
            for index in self._spec.dedicated_teachers:
                section = section_for(self._spec.teachers[index], self._config)
                teacher = self._teachers[index] = LocalTeacher(self._spec, index, section)
                self._senders[index] = Sender(sends_head=teacher.engine.get_data_parallel_rank() == 0)
        return int(teacher.engine.get_data_parallel_rank())

    @register(dispatch_mode=Dispatch.ALL_TO_ALL)
    def score(self, data: TensorDict, ids: list[RowId], is_trained_on: bool) -> dict[int, Shipment]:
        """A rank with no share gets no `ids`, and some row to take the batch's shapes from."""
        tensordict_utils.assign_non_tensor(data, **{ROW_ID: ids or [""]})
        tensordict_utils.maybe_fix_3d_position_ids(data)
        index, shipments = ResponseIndex(data), {}
        for number, local in self._teachers.items():
            routes = index.teachers[local.teacher.seat]
            rows = [row for row in range(len(ids)) if index.counts[row] and routes[row] == number]
            output = local.score(data, rows, is_trained_on and self._spec.objective.reads_states_of(local.teacher))
            is_sender = local.engine.is_mp_src_rank_with_outputs()
            shipments[number] = self._senders[number].ship(output) if is_sender else Shipment()
        return shipments


def _staying_on_the_device(config: DictConfig) -> ExitStack:
    """verl keeps every forward-only model of FSDP on the host, whatever its settings."""
    stack = ExitStack()
    if "fsdp_config" in config.ref and not config.ref.fsdp_config.offload_policy:
        stack.enter_context(replaced(transformer_impl, "CPUOffloadPolicy", lambda **_: None))
        stack.enter_context(replaced(torch.distributed.fsdp, "CPUOffload", lambda **_: None))
    return stack
