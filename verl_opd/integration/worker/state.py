"""All that we keep in one of verl's workers, which may hold the student, the reference model or both."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from omegaconf import DictConfig
from transformers import set_seed
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_id
from verl.workers.engine_workers import TrainingWorker

from verl_opd.config.spec import RunSpec
from verl_opd.integration.cluster.worker_warnings import forward_warnings
from verl_opd.integration.plugin import require_hooks
from verl_opd.integration.repairs.engines import building_engines
from verl_opd.integration.rollout.vocabularies import vocabulary_pairs
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.head_access import check_kernels
from verl_opd.integration.worker.learner import Learner
from verl_opd.integration.worker.policy_model import PolicyModel
from verl_opd.integration.worker.token_passes import LogProbPass
from verl_opd.models.inspection import require_sound_files
from verl_opd.runs.marker import require_marker


def prepare_process(spec: RunSpec) -> None:
    require_hooks()
    forward_warnings(spec.launch_marker)
    if spec.teachers_are_logit_free:
        check_kernels(spec.head_kernel)


@contextmanager
def building_models(spec: RunSpec, config: DictConfig) -> Iterator[None]:
    """First checks what only this node can tell. `config` is `actor_rollout_ref`."""
    prepare_process(spec)
    require_marker(spec.launch_marker)
    for function in spec.objective.functions:
        function.load()  # this node may not see its file
    is_fsdp = config.actor.strategy != "megatron"
    if is_fsdp and spec.settings.trainer.seed is not None:
        # For a new adapter, and for dropout. verl's FSDP engine reads its seed only under full_determinism.
        set_seed(config.actor.fsdp_config.seed + int(os.environ.get("RANK", 0)))
    with building_engines():
        if not spec.student.files_are_checked:
            model, key = config.model, "actor_rollout_ref.model"
            adapter_key = None if model.lora_adapter_path else f"{key}.lora_adapter_path"
            require_sound_files(omega_conf_to_dataclass(model), f"{key}.path={model.path}", adapter_key, is_fsdp)
        yield


class WorkerState:
    def __init__(
        self,
        spec: RunSpec,
        config: DictConfig,
        distillation_config: DictConfig,
        actor: TrainingWorker | None,
        ref: TrainingWorker | None,
    ) -> None:
        model = next(worker.engine.model_config for worker in (actor, ref) if worker)
        pairs = vocabulary_pairs(spec, model.tokenizer, model.trust_remote_code)
        self._spec = spec
        self._by_bytes = {teacher: ByteTeacher(teacher, pair, get_device_id()) for teacher, pair in pairs.items()}
        self._reference = PolicyModel(spec, ref) if ref else None
        self._learner = Learner(spec, config, distillation_config, actor, self._by_bytes) if actor else None

    @property
    def reference(self) -> PolicyModel:
        assert self._reference, "verl asks only a worker that has the reference model"
        return self._reference

    @property
    def learner(self) -> Learner:
        assert self._learner, "verl asks only a worker that has the student"
        return self._learner

    def log_prob_pass(self, is_reference: bool) -> LogProbPass:
        foldings = {teacher: by_bytes.folding for teacher, by_bytes in self._by_bytes.items()}
        return LogProbPass(self._spec, is_reference, foldings)
