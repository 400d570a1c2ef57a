"""verl's config dataclasses with our keys added. The presets point each `_target_` here."""

from dataclasses import dataclass, field
from typing import Any

from verl.trainer.config import AlgoConfig
from verl.trainer.distillation.losses import DistillationLossSettings
from verl.workers.config import distillation as stock

from verl_opd.config.teachers import configured_teachers, placement_of


@dataclass
class AlgorithmConfig(AlgoConfig):
    teacher_advantage: dict[str, Any] = field(default_factory=dict)
    token_advantage: dict[str, Any] = field(default_factory=dict)
    token_weight: dict[str, Any] = field(default_factory=dict)
    token_loss: dict[str, Any] = field(default_factory=dict)
    force_on_policy_ratio: Any = "auto"
    seq_logprob_error_threshold: float | None = None


@dataclass
class DistillationLossConfig(stock.DistillationLossConfig):
    options: dict[str, Any] = field(default_factory=dict)
    support: str = "teacher_topk"
    tail: str = "auto"
    reverse_weight: float = 0.5
    logit_free: Any = "auto"
    head_kernel: str = "auto"

    def __post_init__(self) -> None:
        # The guards have checked the mode. Teachers always give their top k, which the diagnostics read.
        object.__setattr__(self, "loss_settings", DistillationLossSettings(names=[self.loss_mode], use_topk=True))


@dataclass
class TeacherConfig(stock.DistillationTeacherModelConfig):
    placement: str = "auto"
    url: str | None = None
    adapter_path: str | None = None
    served_model_name: str | None = None
    api_key_env: str | None = None
    prompt_key: str | None = None
    system_prompt: str | None = None
    prompt_fn: str | None = None
    alignment: str = "auto"
    chat_template: str = "auto"
    chat_template_kwargs: dict[str, Any] | None = None
    ema: float | None = None
    max_token_len_per_gpu: int | None = None


@dataclass
class DistillationConfig(stock.DistillationConfig):
    """verl's code sees only the teachers in its pool, by name."""

    merge_stop_tokens: bool = True
    off_policy: dict[str, Any] = field(default_factory=dict)
    teacher_requests: dict[str, Any] = field(default_factory=dict)

    def _resolve_teacher_models(self) -> dict[str, TeacherConfig]:
        pool = {
            name: teacher
            for name, teacher in configured_teachers(self).items()
            if placement_of(teacher, self.nnodes).in_pool
        }
        for name, teacher in pool.items():
            teacher.key = name
            if len(pool) == 1:
                teacher.num_replicas = self.nnodes * self.n_gpus_per_node // teacher.per_replica_world_size
        return pool
