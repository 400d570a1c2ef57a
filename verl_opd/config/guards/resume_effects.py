"""What each change of a setting does to a resume: it is applied, starts the data anew, or is refused."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.changes import Change, keys_under, settings_of
from verl_opd.config.fingerprints import ADAPTER, DATA, STUDENT, fingerprint_in, names_files, stored_name
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL
from verl_opd.config.lookups import adapter_rank, is_megatron, loaded_contents, uses_critic
from verl_opd.runs.resume import Checkpoint


@dataclass(frozen=True)
class Effect:
    text: str
    is_refused: bool = False


APPLIED = Effect("applied")
NEW_DATA = Effect("the data starts at its beginning")
SAME_FILES = Effect("the same files")
SAME_ORDER = Effect("the data goes on in the checkpoint's order")
UNKNOWN = Effect("not checked against the checkpoint")

_LORA = keys_under(
    f"{MODEL}.(lora_rank|lora_alpha|target_modules|target_parameters|exclude_modules|lora_adapter_path)",
    rf"{MODEL}.lora.(type|rank|alpha|target_modules|exclude_modules|adapter_path|freeze_\w+)",
)
_OPTIMIZER_KIND = keys_under(f"{ACTOR}.optim.(optimizer|optimizer_impl)", f"{ACTOR}.megatron.use_distributed_optimizer")
_FSDP_SHARDS = keys_under(f"{ACTOR}.fsdp_config.fsdp_size")
_FSDP1_UNITS = keys_under(f"{ACTOR}.fsdp_config.(use_orig_params|wrap_policy)")
_MEGATRON_FORMAT = keys_under(f"{ACTOR}.megatron.use_dist_checkpointing")
_MEGATRON_PARALLELISM = keys_under(rf"{ACTOR}.megatron.\w+_parallel_size")
_MEGATRON_SCHEDULE = keys_under(rf"{ACTOR}.optim.(lr|lr_\w+|min_lr|weight_decay\w*)")
_CRITIC = keys_under("critic.model.path", "critic.optim.(optimizer|lr|betas|weight_decay)", "critic.strategy")
_QUEUE = keys_under("transfer_queue.backend.(storage_backend|SimpleStorage.num_data_storage_units)")
_DATA_ORDER = keys_under("data.(train_max_samples|shuffle|seed|custom_cls)")
_DATA_FILTER = keys_under("data.(max_prompt_length|filter_overlong_prompts|prompt_key|apply_chat_template_kwargs)")
_READ_AT_EACH_LAUNCH = keys_under(
    "algorithm|distillation|openenv|verl_opd|data|trainer|critic|transfer_queue|global_profiler|skip|ray_kwargs",
    "reward",
    "actor_rollout_ref.(rollout|ref|hybrid_engine|nccl_timeout)",
    rf"{ACTOR}.(optim|checkpoint|policy_loss|profiler|ppo_\w+|clip_\w+|kl_\w+|loss_\w+|entropy_\w+|rollout_n|shuffle)",
    f"{ACTOR}.(use_kl_loss|use_dynamic_bsz|use_torch_compile|calculate_entropy|ulysses_sequence_parallel_size)",
    f"{ACTOR}.(fsdp_config|megatron).(param_offload|optimizer_offload)",
    f"{MODEL}.(use_remove_padding|enable_gradient_checkpointing|custom_chat_template|external_lib|lora.merge)",
    f"{MODEL}.override_config.attn_implementation",
)


class Effects:
    def __init__(self, stored: Mapping[str, Any], config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> None:
        self._before, self._config, self._checkpoint = dict(settings_of(stored)), config, checkpoint
        self._facts = facts

    def has_same_files(self, key: str) -> bool | None:
        """None if either launch's files could not be read."""
        before, now = fingerprint_in(self._before, key), self._facts.fingerprints.get(stored_name(key))
        return before == now if before and now else None

    def replaced_files(self, changes: list[Change]) -> list[Change]:
        """Those whose path is as it was."""
        keys = set(filter(names_files, self._before)) - {change.key for change in changes}
        return [
            Change(key, self._before[key], self._before[key])
            for key in sorted(keys)
            if self.has_same_files(key) is False
        ]

    def of(self, change: Change) -> Effect:
        key, data = change.key, self._config.data
        if names_files(key) and self.has_same_files(key):
            return SAME_FILES
        if key == STUDENT and self._may_have_moved(change):
            return Effect(
                "the old files are gone, so this is taken for the same model; its weights are the checkpoint's"
            )
        if why := self._why_refused(change):
            return Effect(why, is_refused=True)
        # The checkpoint holds the shuffler's state. A seed that nobody set is there to draw the validation prompts.
        if key == "data.seed" and self._facts.asked.data.seed is None and not (data.train_max_samples or 0) > 0:
            return SAME_ORDER
        if key == DATA or (_DATA_ORDER.fullmatch(key) and (key != "data.seed" or data.shuffle)):
            return NEW_DATA
        if _DATA_FILTER.fullmatch(key):
            return Effect("applied; if more or fewer prompts pass the length filter, the data starts at its beginning")
        if key == "trainer.v1.trainer_mode" and change.now == "sync":
            return Effect("applied; the prompts that were in flight are skipped")
        return APPLIED if _READ_AT_EACH_LAUNCH.fullmatch(key) else UNKNOWN

    def _may_have_moved(self, change: Change) -> bool:
        """A checkpoint with no fingerprint, on a machine where the student lies somewhere else."""
        assert self._facts.student
        summary = vars(self._facts.student.summary)
        is_alike = all(
            self._before.get(f"verl_opd.facts.student.{fact}", summary[fact]) == summary[fact]
            for fact in ("vocab_size", "layers")
        )
        return is_alike and os.path.isdir(change.now) and self.has_same_files(STUDENT) is None

    def _why_refused(self, change: Change) -> str | None:
        key, config, before = change.key, self._config, self._before
        contents, actor = loaded_contents(config), config.actor_rollout_ref.actor
        if key == STUDENT:
            return "the checkpoint's weights would replace this student's"
        if _LORA.fullmatch(key):
            return self._why_adapter_differs()
        if _OPTIMIZER_KIND.fullmatch(key) and "optimizer" in contents:
            return f"the checkpoint has another optimizer's state, which {ACTOR}.checkpoint.load_contents can leave out"
        if _FSDP_SHARDS.fullmatch(key) and self._shards(change.before) != self._shards(change.now):
            return "the checkpoint is sharded otherwise"
        if (_FSDP1_UNITS.fullmatch(key) and actor.strategy == "fsdp") or _MEGATRON_FORMAT.fullmatch(key):
            return "the checkpoint is laid out otherwise"
        if _MEGATRON_PARALLELISM.fullmatch(key):
            is_bound = "optimizer" in contents and not before.get(f"{ACTOR}.megatron.dist_ckpt_optim_fully_reshardable")
            if is_bound or "extra" in contents:
                return f"only the weights fit another layout, and {ACTOR}.checkpoint.load_contents=[model] loads those"
        if is_megatron(config) and _MEGATRON_SCHEDULE.fullmatch(key) and actor.optim.use_checkpoint_opt_param_scheduler:
            return f"{ACTOR}.optim.use_checkpoint_opt_param_scheduler=true keeps the checkpoint's"
        if _CRITIC.fullmatch(key) and uses_critic(config):
            return "verl keeps the critic's weights and optimizer as the checkpoint has them"
        loads_queue = config.trainer.v1.trainer_mode != "sync" and (self._checkpoint.path / "transfer_queue").exists()
        if _QUEUE.fullmatch(key) and loads_queue:
            return "the checkpoint holds the prompts in flight in the old layout"
        return None

    def _shards(self, fsdp_size: int | None) -> int:
        ranks = self._checkpoint.ranks
        return fsdp_size if fsdp_size and 0 < fsdp_size < ranks else ranks

    def _why_adapter_differs(self) -> str | None:
        before, model = self._before, self._config.actor_rollout_ref.model
        had_adapter = bool(before.get(f"{MODEL}.lora_rank") or before.get(f"{MODEL}.lora.rank"))
        if not had_adapter and not adapter_rank(model):
            return None
        if not had_adapter:
            ignored = f", and ignored {ADAPTER}, which is best set to null" if before.get(ADAPTER) else ""
            return f"the checkpoint has trained every weight{ignored}"
        # An adapter's own files decide its shape, whatever the other keys say.
        return None if self.has_same_files(ADAPTER) else "the checkpoint has another adapter"
