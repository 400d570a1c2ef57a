"""The student or the reference model, in verl's training worker."""

from tensordict import TensorDict
from verl.workers.engine_workers import TrainingWorker

from verl_opd.config.spec import RunSpec
from verl_opd.integration.worker.head_access import head_access_for
from verl_opd.integration.worker.token_passes import TokenPass


class PolicyModel:
    def __init__(self, spec: RunSpec, worker: TrainingWorker) -> None:
        logit_free = spec.logit_free and not spec.student.logit_free_blocker
        self.worker = worker
        self.access = head_access_for(worker.engine, logit_free, spec.student.packing, spec.head_kernel)

    def select(self, token_pass: TokenPass, data: TensorDict) -> None:
        """For verl's next call on `data`."""
        self.access.set_flags(data)
        self.worker.set_loss_fn(self.access.loss_function(token_pass))
