"""Where the logits must be built after all, and settings that insist that they are not."""

from fnmatch import fnmatchcase

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, Findings, Refusal
from verl_opd.config.lookups import is_megatron, is_on_cpu
from verl_opd.config.megatron import overrides_of
from verl_opd.config.model_files import ModelFiles
from verl_opd.core.heads.kernel_choice import has_triton

# Megatron's settings that use its output layer's own forward or backward, or change the logits after it.
_NEED_THE_LAYER = ("defer_embedding_wgrad_compute", "fp8_output_proj", "mtp_num_layers", "use_mup")


def _blocker_on_megatron(config: DictConfig, files: ModelFiles, is_student: bool) -> str | None:
    section = config.actor_rollout_ref
    engines = [section.ref.megatron, *([section.actor.megatron] if is_student else [])]
    if hasattr(files.hf_config, "vision_config"):
        return "Megatron wraps a vision model's head in code of its own"
    if any(engine.use_megatron_fsdp for engine in engines):
        return "Megatron's own FSDP frees the head's weight"
    if is_student and section.model.mtp.enable:
        return "multi-token prediction shares its head"
    if is_student and section.model.lora.rank and _adapts_output_layer(section.model.lora):
        return "LoRA is on its head"
    # A teacher takes over none of the settings that only serve training.
    keys = _NEED_THE_LAYER if is_student else ("use_mup",)
    return next((f"{key} is set" for engine in engines for key in keys if overrides_of(engine).get(key)), None)


def _adapts_output_layer(lora: DictConfig) -> bool:
    def names_it(patterns: list[str] | None) -> bool:
        return any(fnmatchcase("output_layer", pattern) for pattern in patterns or ())

    return names_it(lora.target_modules) if lora.target_modules else not names_it(lora.exclude_modules)


def megatron_hands_over_hidden_states(config: DictConfig, facts: Facts) -> Findings:
    for files in filter(None, [facts.student, *facts.teacher_files.values()] if is_megatron(config) else []):
        if blocker := _blocker_on_megatron(config, files, is_student=files is facts.student):
            files.learn(logit_free_blocker=files.summary.logit_free_blocker or blocker)
    yield from ()


def head_is_as_asked(config: DictConfig, facts: Facts) -> Findings:
    loss, blocker = config.distillation.distillation_loss, facts.student and facts.student.summary.logit_free_blocker
    if loss.logit_free is True and blocker:
        yield Refusal(f"{LOSS}.logit_free=true cannot be exact for the student: {blocker}. Set {LOSS}.logit_free=auto.")
    if loss.head_kernel != "triton":
        return
    named, remedy = f"{LOSS}.head_kernel=triton", f"{LOSS}.head_kernel=auto"
    if loss.logit_free is False or blocker:
        why = blocker or f"{LOSS}.logit_free=false"
        yield Refusal(f"{named} would not be used: the student builds its logits, since {why}. Set {remedy}.")
    elif is_on_cpu(config):
        yield Refusal(f"{named} needs a GPU, and this run has hardware=cpu. Set {remedy}.")
    elif not has_triton():
        yield facts.refusal_at_launch(
            f"{named} needs Triton, which is not installed here. Install torch's build for your GPU, or set {remedy}."
        )
