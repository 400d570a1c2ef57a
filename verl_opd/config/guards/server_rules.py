"""Checks that each teacher can read all that it will be given, and asks each URL's server."""

from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlsplit

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.contexts import context_for, reserved_tokens, served_context
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, MODEL, ROLLOUT, Caution, Findings, Refusal, Rewrite
from verl_opd.config.guards.sampler_rules import has_custom_loop
from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.spec import shared_vocabulary
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import override
from verl_opd.errors import UserError
from verl_opd.releases import VLLM
from verl_opd.teachers.connection import API_KEY_VARIABLE
from verl_opd.teachers.probe import probe
from verl_opd.teachers.served_models import is_same_path
from verl_opd.teachers.trials import CHOSEN_IDS_SINCE

_PROBE_SECONDS = 60
_SHORTEN = "Lower data.max_prompt_length or data.max_response_length."
# A teacher's own prompts are measured on a few rows, and another tokenizer may need several tokens for one.
_TEACHER_PROMPT_FACTOR, _TEACHER_PROMPT_SLACK, _RETOKENIZED_FACTOR = 2, 8192, 4


def server_keys_have_a_server(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        for key, is_set in (
            ("served_model_name", teacher.served_model_name),
            ("api_key_env", teacher.api_key.is_required),
        ):
            if is_set and not teacher.url:
                yield Refusal(
                    f"{teacher.setting(key)} is for a server, but {teacher.setting('url')} is not set. Set it."
                )
    if len(sharing := _sharing_the_default_key(facts)) > 1:
        owner = f"{sharing[0].setting('api_key_env')}={API_KEY_VARIABLE}"
        yield Refusal(
            f"The key in {API_KEY_VARIABLE} would go to the servers of {' and '.join(each.name for each in sharing)}. "
            f"Give each teacher that it belongs to an override such as {owner}; the others then get no key."
        )


def _sharing_the_default_key(facts: Facts) -> list[Teacher]:
    """One teacher for each server that would get it without having asked."""
    unnamed = (each for each in facts.teachers if each.url and each.api_key.is_sent and not each.api_key.is_required)
    return list({urlsplit(str(each.url))[:2]: each for each in unnamed}.values())


def contexts_are_long_enough(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    if facts.student:
        yield from _students_context(rollout, facts.student)
    may_ask = facts.launching and len(_sharing_the_default_key(facts)) < 2
    for teacher, teacher_files, _ in facts.teachers_with_files():
        prompt, with_answers = facts.teacher_prompt_lengths.get(teacher.name, (rollout.prompt_length,) * 2)
        needed, inference = prompt + rollout.response_length, config.distillation.teacher_models[teacher.name].inference
        context, reserved, remedy = teacher_files.context_length, 0, _SHORTEN
        if teacher.placement.in_pool:
            key, reserved = teacher.setting("inference.max_model_len"), reserved_tokens(inference.name)
            yield from _within_the_model(key, inference, teacher_files)
            context = inference.max_model_len or _pool_context(config, facts, teacher, with_answers)
            remedy = f"Set {key}=null." if inference.max_model_len else _SHORTEN
        most_tokens = context and context - reserved
        if teacher.placement.is_external:
            most_tokens = (yield from _probed(teacher, needed, config, facts)) if may_ask and teacher.url else None
        elif most_tokens and needed > most_tokens:
            yield Refusal(
                f"The context of {teacher.setting('model_path')} is {context} tokens, and it must read "
                f"{needed + reserved}. {remedy}"
            )
        teacher_files.learn(most_tokens=most_tokens)
        if most_tokens and needed <= most_tokens < with_answers + rollout.response_length:
            yield Caution(
                f"With the answers that {teacher.setting('prompt_fn')} quotes, a sample may have "
                f"{with_answers + rollout.response_length:,} tokens, and the teacher can read {most_tokens:,}. "
                "Longer ones will count as failures."
            )


def _students_context(rollout: DictConfig, student: ModelFiles) -> Findings:
    longest, key = rollout.prompt_length + rollout.response_length, f"{ROLLOUT}.max_model_len"
    if (limit := student.context_length) and longest > limit:
        yield Refusal(
            f"Prompt and response may be {longest} tokens, but the context of {MODEL}.path is {limit}. {_SHORTEN}"
        )
    elif (served := served_context(rollout.name, student)) and longest > served:
        yield Refusal(
            f"Prompt and response may be {longest} tokens, but verl's {rollout.name} server would end each answer at "
            f"the model's {served} positions. Set +{MODEL}.override_config.max_position_embeddings={limit}."
        )
    elif (chosen := rollout.max_model_len) and chosen <= rollout.prompt_length:
        yield Refusal(f"{key}={chosen} leaves a prompt of {rollout.prompt_length} tokens no answer. Set {key}=null.")
    elif chosen and chosen < longest:
        yield Caution(f"{key}={chosen} ends the answers to long prompts before data.max_response_length.")
    else:
        yield from _within_the_model(key, rollout, student)


def _within_the_model(key: str, engine: DictConfig, files: ModelFiles) -> Findings:
    served, chosen = served_context(engine.name, files), engine.max_model_len
    if engine.name != TRANSFORMERS_ROLLOUT and chosen and served and chosen > served:
        yield Refusal(
            f"{key}={chosen} is more than the model's {served} positions, which verl refuses. Set {key}=null."
        )


def _pool_context(config: DictConfig, facts: Facts, teacher: Teacher, prompt: int) -> int | None:
    rollout, inference = config.actor_rollout_ref.rollout, config.distillation.teacher_models[teacher.name].inference
    files = facts.teacher_files[teacher.name]
    if has_custom_loop(config, facts):
        return served_context(inference.name, files)
    answer = rollout.response_length * (_RETOKENIZED_FACTOR if teacher.by_bytes else 1)
    if teacher.prompt_spec.keys_in_use:
        prompt = _TEACHER_PROMPT_FACTOR * prompt + _TEACHER_PROMPT_SLACK
    verl_demands = inference.prompt_length + inference.response_length
    return context_for(max(prompt + answer, verl_demands), inference.name, files)


def engines_are_started_for_the_runs_lengths(config: DictConfig, facts: Facts) -> Findings:
    """verl would start each for all the positions of its model."""
    rollout = config.actor_rollout_ref.rollout
    if facts.student and not rollout.max_model_len and not has_custom_loop(config, facts):
        context = context_for(rollout.prompt_length + rollout.response_length, rollout.name, facts.student)
        yield Rewrite(f"{ROLLOUT}.max_model_len", context, None)
    for teacher, teacher_files, _ in facts.teachers_with_files():
        if teacher.placement.in_pool and teacher_files.summary.most_tokens:
            context = teacher_files.summary.most_tokens + reserved_tokens(teacher.pool_engine)
            yield Rewrite(teacher.setting("inference.max_model_len"), context, None)


def pool_has_room_for_teacher_prompts(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    for teacher, teacher_files, _ in facts.teachers_with_files():
        longest = facts.teacher_prompt_lengths.get(teacher.name, (rollout.prompt_length,) * 2)[1]
        if teacher_files.summary.most_tokens:
            longest = min(longest, teacher_files.summary.most_tokens - rollout.response_length)
        if (
            teacher.placement.in_pool
            and config.distillation.teacher_models[teacher.name].inference.prompt_length < longest
        ):
            yield Rewrite(teacher.setting("inference.prompt_length"), longest, "the longest of its own prompts")


def _chosen_ids(teacher: Teacher, config: DictConfig, facts: Facts) -> int:
    """How many its server is asked for at each token."""
    if not (facts.student and facts.objective.asks_for_chosen_ids(teacher)) or config.trainer.val_only:
        return 0
    summaries = [files.summary for files in facts.teacher_files.values()]
    vocabulary = shared_vocabulary(config, facts.student.summary, summaries, facts.teachers)
    return vocabulary.ids_asked_with(facts.objective.topk)


def pool_scores_chosen_ids(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        if not (teacher.placement.in_pool and (width := _chosen_ids(teacher, config, facts))):
            continue
        needs = f"{LOSS}.support=student_topk needs servers that score chosen ids at each token"
        otherwise = f"{teacher.setting('placement')}=dedicated, or {LOSS}.support=teacher_topk"
        if teacher.pool_engine == "sglang":
            yield Refusal(f"{needs}, and SGLang takes only one list for all positions. Set {otherwise}.")
        elif teacher.pool_engine == VLLM.name:
            if replace(VLLM, bounds=f">={CHOSEN_IDS_SINCE}").problem(found := VLLM.installed):
                yield facts.refusal_at_launch(
                    f"{needs}. vLLM does from {CHOSEN_IDS_SINCE} on, and {found} is installed. Set {otherwise}."
                )
            key = teacher.setting("inference.engine_kwargs.vllm.max_logprobs")
            if (OmegaConf.select(config, key) or 0) < width:
                yield Rewrite(key, width, "the student's top k, the stop tokens and the sampled one")


def _probed(teacher: Teacher, context_length: int, config: DictConfig, facts: Facts) -> Any:
    """Yields findings, and returns the most tokens that the server can score."""
    distillation, model_path = config.distillation, str(teacher.model_path)
    teacher_files = facts.teacher_files[teacher.name]
    try:
        server = probe(
            str(teacher.url),
            teacher.api_key,
            model_path=model_path,
            served_model_name=teacher.served_model_name,
            context_length=context_length,
            topk=distillation.distillation_loss.topk,
            timeout=min(_PROBE_SECONDS, distillation.teacher_requests.timeout),
            chosen_ids=_chosen_ids(teacher, config, facts),
            images=facts.image_trials.get(teacher.name),
        )
    except UserError as error:
        yield Refusal(f"{teacher.setting('url')}: {error}")
        return None
    teacher_files.learn(server=asdict(server))
    names = filter(None, (server.model, server.weights))
    if not (teacher.served_model_name or any(is_same_path(name, model_path) for name in names)):
        yield Caution(
            f"The server's {server.weights or server.model} is taken for {model_path} by its name alone. "
            f"If they are the same weights, say so with {override(teacher.setting('served_model_name'), server.model)}."
        )
    return server.most_tokens
