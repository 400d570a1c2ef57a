"""Checks that each teacher can read all that it will be given, and asks each URL's server."""

from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import override
from verl_opd.errors import UserError
from verl_opd.teachers.connection import API_KEY_VARIABLE
from verl_opd.teachers.probe import probe
from verl_opd.teachers.served_models import is_same_path

_PROBE_SECONDS = 60
_SHORTEN = "Lower data.max_prompt_length or data.max_response_length."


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
    longest = rollout.prompt_length + rollout.response_length
    if facts.student and (limit := facts.student.context_length) and longest > limit:
        yield Refusal(
            f"Prompt and response may be {longest} tokens, but the context of {MODEL}.path is {limit}. {_SHORTEN}"
        )
    may_ask = facts.launching and len(_sharing_the_default_key(facts)) < 2
    for teacher, its, _ in facts.teachers_with_files():
        prompt, with_answers = facts.teacher_prompt_lengths.get(teacher.name, (rollout.prompt_length,) * 2)
        needed, inference = prompt + rollout.response_length, config.distillation.teacher_models[teacher.name].inference
        reserved = not teacher.placement.in_trainer  # a server insists on generating one token
        context = (teacher.placement.in_pool and inference.max_model_len) or its.context_length
        most_tokens = context and context - reserved
        if teacher.placement.is_external:
            most_tokens = (yield from _probed(teacher, its, needed, config)) if may_ask and teacher.url else None
        elif most_tokens and needed > most_tokens:
            yield Refusal(
                f"The context of {teacher.setting('model_path')} is {context} tokens, and it must read "
                f"{needed + reserved}. {_SHORTEN}"
            )
        its.learn(most_tokens=most_tokens)
        if most_tokens and needed <= most_tokens < with_answers + rollout.response_length:
            yield Caution(
                f"With the answers that {teacher.setting('prompt_fn')} quotes, a sample may have "
                f"{with_answers + rollout.response_length:,} tokens, and the teacher can read {most_tokens:,}. "
                "Longer ones will count as failures."
            )


def pool_has_room_for_own_prompts(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    for teacher, its, _ in facts.teachers_with_files():
        longest = facts.teacher_prompt_lengths.get(teacher.name, (rollout.prompt_length,) * 2)[1]
        if its.summary.most_tokens:
            longest = min(longest, its.summary.most_tokens - rollout.response_length)
        if (
            teacher.placement.in_pool
            and config.distillation.teacher_models[teacher.name].inference.prompt_length < longest
        ):
            yield Rewrite(teacher.setting("inference.prompt_length"), longest, "the longest of its own prompts")


def _probed(teacher: Teacher, its: ModelFiles, context_length: int, config: DictConfig) -> Any:
    """Yields findings, and returns the most tokens that the server can score."""
    distillation, model_path = config.distillation, str(teacher.model_path)
    try:
        server = probe(
            str(teacher.url),
            teacher.api_key,
            model_path=model_path,
            served_model_name=teacher.served_model_name,
            context_length=context_length,
            topk=distillation.distillation_loss.topk,
            timeout=min(_PROBE_SECONDS, distillation.teacher_requests.timeout),
        )
    except UserError as error:
        yield Refusal(f"{teacher.setting('url')}: {error}")
        return None
    its.learn(server=asdict(server))
    names = filter(None, (server.model, server.weights))
    if not (teacher.served_model_name or any(is_same_path(name, model_path) for name in names)):
        yield Caution(
            f"The server's {server.weights or server.model} is taken for {model_path} by its name alone. "
            f"If they are the same weights, say so with {override(teacher.setting('served_model_name'), server.model)}."
        )
    return server.most_tokens
