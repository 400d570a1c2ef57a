"""Makes sure that each adapter is applied, whole: in the trainer, and in the student's rollouts."""

from collections.abc import Generator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.lookups import is_megatron, uses_lora
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.wording import override, shown
from verl_opd.errors import first_line
from verl_opd.models.adapters import Adapter, adapter_file, examine_adapter, read_adapter_config
from verl_opd.models.weights import BadFiles

_ON_THE_HEAD = "LoRA is on its head"


def adapter_is_the_engines(config: DictConfig, facts: Facts) -> Findings:
    """verl takes either engine's keys for LoRA, and so skips the reference model, but trains every weight."""
    model = config.actor_rollout_ref.model
    if is_megatron(config):
        for key, unset, megatrons in (
            ("lora_rank", 0, "lora.rank"),
            ("lora_adapter_path", "null", "lora.adapter_path"),
        ):
            if model[key]:
                yield Refusal(
                    f"{MODEL}.{key} is for FSDP, and Megatron would train every weight. "
                    f"Set {MODEL}.{key}={unset} and {override(f'{MODEL}.{megatrons}', model[key])}."
                )
        if model.lora.adapter_path and not model.lora.rank:
            yield Refusal(f"{MODEL}.lora.adapter_path is not loaded at rank 0. Set {MODEL}.lora.rank to the adapter's.")
        return
    if model.lora.rank and not (model.lora_rank or model.lora_adapter_path):
        yield Refusal(
            f"{MODEL}.lora.rank is for Megatron, and FSDP would train every weight. "
            f"Set {MODEL}.lora.rank=0 and {MODEL}.lora_rank={model.lora.rank}."
        )
    if model.lora.adapter_path and not model.lora_adapter_path:
        yield Refusal(
            f"{MODEL}.lora.adapter_path is for Megatron, and FSDP would not load it. "
            f"Set {MODEL}.lora.adapter_path=null and {override(f'{MODEL}.lora_adapter_path', model.lora.adapter_path)}."
        )


def students_adapter_is_examined(config: DictConfig, facts: Facts) -> Findings:
    model, student = config.actor_rollout_ref.model, facts.student
    if is_megatron(config) or not student or not (model.lora_rank or model.lora_adapter_path):
        return
    if path := model.lora_adapter_path:
        named, remedy = f"{MODEL}.lora_adapter_path={path}", f"Set it to an adapter that peft saved for {model.path}."
    else:
        named, remedy = f"LoRA on {MODEL}.target_modules={shown(model.target_modules)}", "Name layers that it has."
    try:
        location = path and facts.inspector.local_copy(path)
        lora_config = read_adapter_config(location) if path else _new_adapter(model)
        adapter = yield from _examined(config, facts, named, student, lora_config, location)
    except BadFiles as fault:
        yield Refusal(f"{named} {fault}. {remedy}")
        return
    facts.students_adapter, facts.continued_adapter = adapter, lora_config if path else None
    is_tied = getattr(student.hf_config, "tie_word_embeddings", False)
    if is_tied and (adapter.changes_embedding or adapter.changes_head):
        way_out = "Merge it into the model, and train that" if path else "Leave that layer out"
        yield Refusal(f"{named} changes the embedding or the head, and the rollouts keep those tied. {way_out}.")


def frozen_head_keeps_stop_tokens(config: DictConfig, facts: Facts) -> Findings:
    """A base model has never learnt the row of its teacher's stop token, and LoRA on the body cannot reach that row."""
    model, student = config.actor_rollout_ref.model, facts.student
    if student and uses_lora(config) and not (facts.students_adapter and facts.students_adapter.changes_head):
        stops, is_borrowed = student.summary.stop_ids, model.tokenizer_path not in (None, model.path)
        trained_stops = [token for token in stops if token in student.trained_stop_ids]
        student.learn(learnable_stop_ids=trained_stops if trained_stops and is_borrowed else stops)
    yield from ()


def students_adapter_is_trained(config: DictConfig, facts: Facts) -> Findings:
    if continued := facts.continued_adapter:
        yield Rewrite(f"{MODEL}.lora_rank", continued.r, "the rank of the adapter that is continued")
        yield Rewrite(f"{MODEL}.lora_alpha", continued.lora_alpha, None)
    if facts.students_adapter and not facts.students_adapter.is_plain:
        yield Rewrite(f"{MODEL}.lora.merge", True, "rollout servers take only plain LoRA on linear layers")


def _new_adapter(model: DictConfig) -> Any:
    from peft import LoraConfig

    keys: Any = OmegaConf.to_container(model, resolve=True)
    targets = {key: keys.get(key) for key in ("target_modules", "target_parameters", "exclude_modules")}
    return LoraConfig(r=model.lora_rank, lora_alpha=model.lora_alpha, **targets)


def _examined(
    config: DictConfig, facts: Facts, named: str, files: ModelFiles, lora_config: Any, location: str | None
) -> Generator[Caution | Refusal, None, Adapter]:
    try:
        skeleton = files.skeleton()
    except Exception as error:
        yield Caution(f"The adapter is not checked, since its model cannot be built here ({first_line(error)}).")
        return Adapter(changes_head=False, changes_embedding=False, is_on_linear_layers=False, is_plain=False)
    file = location and adapter_file(location)
    if location and not file:
        yield facts.refusal_at_launch(f"{named} has no adapter_model.safetensors. Download or save the adapter again.")
    adapter = examine_adapter(skeleton, lora_config, file)
    if adapter.changes_head:
        files.learn(logit_free_blocker=_ON_THE_HEAD)
    if not adapter.is_on_linear_layers and config.actor_rollout_ref.actor.strategy == "fsdp":
        yield Refusal(
            f"{named} is more than LoRA on linear layers, which FSDP1 cannot shard. Set {ACTOR}.strategy=fsdp2."
        )
    return adapter


def standalone_rollouts_get_the_adapter(config: DictConfig, facts: Facts) -> Findings:
    model = config.actor_rollout_ref.model
    if config.trainer.v1.trainer_mode == "separate_async" and (model.lora_rank or model.lora.rank):
        yield Rewrite(f"{MODEL}.lora.merge", True, "verl would send separate rollout servers the base weights alone")


def teachers_adapters_are_applied(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if not teacher.adapter_path:
            continue
        key, placement = teacher.setting("adapter_path"), teacher.placement
        named, files = f"{key}={teacher.adapter_path}", facts.teacher_files.get(teacher.name)
        merge = f"merge it into the model with peft's merge_and_unload, and set {key}=null"
        if placement.is_student or not placement.on_engine:
            served = f"or serve it, and name it in {teacher.setting('served_model_name')}; " if teacher.url else ""
            yield Refusal(
                f"{named} is not applied with placement={placement.name}. "
                f"Set {teacher.setting('placement')}=colocated; {served}or {merge}."
            )
        elif is_megatron(config):
            yield Refusal(f"{named} is not applied on Megatron. Use FSDP; or {merge}.")
        elif files:
            try:
                location = facts.inspector.local_copy(teacher.adapter_path)
                yield from _examined(config, facts, named, files, read_adapter_config(location), location)
            except BadFiles as fault:
                yield Refusal(f"{named} {fault}. Set it to an adapter that peft saved for {teacher.model_path}.")
