"""Refuses given answers that are missing, or that nothing would learn from, and counts those that will be cut."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.given import GivenAnswers, given_answers_of
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, ROLLOUT, Caution, Findings, Note, Refusal
from verl_opd.config.lookups import uses_critic
from verl_opd.config.spec import shared_vocabulary
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import shown
from verl_opd.data.given_answers import AnswerTokenizer, BadAnswer, Conversation, conversation_of, stopped_column
from verl_opd.errors import first_line
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING

_KEYS, _DATA = "distillation.off_policy", "data.train_files"
_LIMIT = "data.max_response_length"
_CUSTOM_ROWS_TRIED = 32
_MOST_TOKENIZED = 500  # of the answers that may be too long; at 20,000 tokens each, some twenty seconds
_ROWS_AT_A_TIME = 256


def share_has_an_effect(config: DictConfig, facts: Facts) -> Findings:
    keys, given = config.distillation.off_policy, given_answers_of(config, facts.objective)
    if not keys.share and (keys.steps is not None or keys.nll_coef):
        yield Refusal(
            f"{_KEYS}.steps={shown(keys.steps)} and nll_coef={keys.nll_coef:g} have no effect, since {_KEYS}.share=0. "
            f"Set {_KEYS}.share=1, or {_KEYS}.steps=null {_KEYS}.nll_coef=0."
        )
    if not given:
        return
    share, teachers = f"{_KEYS}.share={given.share:g}", facts.teachers
    if not (given.are_taught or given.learn_untaught):
        yield Refusal(
            f"{share} has no effect: a given answer stays out of the policy loss, and this run has no other. "
            f"Set {_KEYS}.nll_coef=1" + (f", or {LOSS}.loss_mode=forward_kl." if teachers else ".")
        )
    elif not given.learn_untaught and all(each.reading.prompt_fn == SUCCESSFUL_SIBLING for each in teachers):
        yield Refusal(
            f"{share} has no effect: a given answer has no group, so prompt_fn={SUCCESSFUL_SIBLING} leaves it "
            f"without a teacher. Set {_KEYS}.nll_coef=1."
        )
    total = _steps_of_the_run(config, facts)
    steps = min(filter(None, (given.steps, total)), default=None)
    if steps and given.share * (prompts := steps * config.data.train_batch_size) < 1:
        yield Refusal(
            f"{share} has no effect: of {prompts:,} prompts, that is less than one. Raise it, or set it to 0."
        )
    if given.steps and total and given.steps >= total:
        yield Caution(
            f"The run ends at step {total:,}, so it never comes to the switch at {_KEYS}.steps={given.steps}."
        )


def _steps_of_the_run(config: DictConfig, facts: Facts) -> int | None:
    dataset, trainer = facts.datasets.get(_DATA, ()), config.trainer
    by_epochs = len(dataset) // config.data.train_batch_size * trainer.total_epochs
    return min(filter(None, (trainer.total_training_steps, by_epochs)), default=None)


def features_do_without_a_rollout(config: DictConfig, facts: Facts) -> Findings:
    if not (given := given_answers_of(config, facts.objective)):
        return
    policy_loss = config.actor_rollout_ref.actor.policy_loss.loss_mode
    conflicts = {
        f"{ACTOR}.policy_loss.loss_mode=vanilla": policy_loss == "bypass_mode"
        and "verl's policy loss bypass_mode fails on a micro-batch of those alone",
        "algorithm.adv_estimator=grpo critic.enable=false": uses_critic(config) and "a critic would learn no reward",
        "algorithm.filter_groups.enable=false": OmegaConf.select(config, "algorithm.filter_groups.enable")
        and "the filter would keep every one of them, and drop only the student's",
        f"{ROLLOUT}.enable_rollout_routing_replay=false": config.actor_rollout_ref.rollout.enable_rollout_routing_replay
        and "there are no routes to replay",
    }
    for remedy, why in conflicts.items():
        if why:
            yield Refusal(f"{_KEYS}.share={given.share:g} gives rows with no rollout, and {why}. Set {remedy}.")


def answers_can_be_read(config: DictConfig, facts: Facts) -> Findings:
    given, dataset = given_answers_of(config, facts.objective), facts.datasets.get(_DATA)
    if not given or dataset is None or not len(dataset):
        return
    table, named = facts.tables.get(_DATA), f"{_KEYS}.response_key={given.column}"
    columns = list(dataset[0]) if table is None else table.column_names
    if given.column not in columns:
        yield Refusal(
            f"{_DATA} has no column {named}; it has {', '.join(columns)}. Write it with `verl-opd generate` or "
            f"`verl-opd prepare --response COLUMN`, or set {_KEYS}.response_key."
        )
        return
    if table is not None and not isinstance(table[0].get(config.data.prompt_key), list):
        return  # another rule refuses that
    faults: dict[str, list[Any]] = {}  # by remedy: the first one's text, and their count
    teachers, has_images = facts.teachers, facts.has_media(config)
    limit, routing = config.actor_rollout_ref.rollout.response_length, config.distillation.teacher_key
    may_be_cut, unfinished, rows = [], 0, 0
    for number, (prompt, row) in enumerate(_rows(config, facts, given)):
        rows += 1
        try:
            conversation = conversation_of(prompt, row, given.column)
        except BadAnswer as error:
            fault: tuple[str, str] | None = str(error), "Correct or remove such rows"
        else:
            its = [each for each in teachers if len(teachers) == 1 or each.key == str(row.get(routing))]
            fault = _conflict(conversation, prompt, its[0] if its and given.are_taught else None, has_images)
            unfinished += not conversation.has_stopped
            if (conversation.most_tokens or limit + 1) > limit:
                may_be_cut.append(number)
        if fault:
            text = f"row {number + 1:,} of {_DATA}, whose prompt ends with {_end_of(prompt)!r}, {fault[0]}"
            faults.setdefault(fault[1], [text, 0])[1] += 1
    for remedy, (text, count) in faults.items():
        others = f"; {count - 1:,} more row(s) cannot be used either" if count > 1 else ""
        yield Refusal(f"With {named}, the answer in {text}{others}. {remedy}.")
    if not faults and facts.student and facts.student.chat_template and len(facts.teacher_files) == len(teachers):
        yield from _described(config, facts, given, rows, may_be_cut, unfinished)


def _rows(
    config: DictConfig, facts: Facts, given: GivenAnswers, numbers: list[int] | None = None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each row's prompt, and what else these rules read of it."""
    dataset, table, prompt_key = facts.datasets[_DATA], facts.tables.get(_DATA), config.data.prompt_key
    if table is None:
        chosen = islice(range(len(dataset)), _CUSTOM_ROWS_TRIED) if numbers is None else numbers
        yield from ((row["raw_prompt"], row) for row in map(dataset.__getitem__, chosen))
        return
    wanted = {prompt_key, given.column, stopped_column(given.column), config.distillation.teacher_key}
    table = table.select_columns([name for name in table.column_names if name in wanted])
    for batch in (table if numbers is None else table.select(numbers)).iter(_ROWS_AT_A_TIME):
        rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
        yield from ((row[prompt_key] or [], row) for row in rows)


def _end_of(prompt: list[dict[str, Any]]) -> str:
    return str(prompt[-1].get("content") if prompt else "")[-40:]


def _conflict(
    conversation: Conversation, prompt: Any, teacher: Teacher | None, has_images: bool
) -> tuple[str, str] | None:
    as_text = "Give only the last answer, as text"
    if teacher and teacher.by_bytes and len(conversation.turns) > 1:
        return f"has several turns, which {teacher.named} cannot follow by bytes", as_text
    if conversation.prompt != prompt and has_images:
        return "is a whole conversation, which takes the place of the prompt and of its images", as_text
    if len(conversation.prompt) != len(prompt) and teacher and teacher.reading.prompt_key:
        return f"begins within the prompt, which {teacher.setting('prompt_key')} replaces", as_text
    return None


def _described(
    config: DictConfig, facts: Facts, given: GivenAnswers, rows: int, may_be_cut: list[int], unfinished: int
) -> Findings:
    assert facts.student
    limit, tokenizer = config.actor_rollout_ref.rollout.response_length, facts.student.tokenizer
    options: Any = OmegaConf.to_container(config.data.apply_chat_template_kwargs, resolve=True)
    tried = may_be_cut[:: -(-len(may_be_cut) // _MOST_TOKENIZED) or 1]
    summaries = [files.summary for files in facts.teacher_files.values()]
    vocabulary = shared_vocabulary(config, facts.student.summary, summaries, facts.teachers)
    try:
        answers = AnswerTokenizer(tokenizer, options, vocabulary.own_stop_ids)
        found = _rows(config, facts, given, tried) if tried else ()
        cut = sum(answers.tokens(conversation_of(*row, given.column), limit).is_cut for row in found)
    except Exception as error:
        yield Refusal(
            f"The student's chat template cannot carry the given answers ({first_line(error)}). Correct their turns, "
            "or set actor_rollout_ref.model.custom_chat_template."
        )
        return
    cut = round(cut * len(may_be_cut) / max(1, len(tried)))
    count = (
        f"{'about ' if len(tried) < len(may_be_cut) else ''}{cut:,} of {'' if _DATA in facts.tables else 'the first '}"
    )
    when = "at every step" if given.steps is None else f"up to step {given.steps:,}"
    ending = tokenizer.convert_ids_to_tokens(answers.stop_id)
    text = f"{given.share * 100:g}% of the prompts train on the column {given.column} and {ending!r}, {when}"
    text += f"; {count}{rows:,} answers will be cut at {limit:,} tokens"
    text += f"; {unfinished:,} did not stop, and get no stop token" if unfinished else ""
    yield Note("given", text + ("; no teacher reads them" if facts.teachers and not given.are_taught else ""))
    if 2 * cut > rows and facts.is_left_at(_LIMIT, base_defaults()["data"]["max_response_length"]):
        yield Refusal(
            f"Most given answers are longer than the default {_LIMIT}, so they would be cut, and not teach stopping. "
            f"Raise it; or set {_LIMIT}={limit} if that is meant."
        )
    elif 2 * cut > rows:
        yield Caution("Most given answers are cut, so they will not teach stopping. Raise data.max_response_length.")


RULES = (share_has_an_effect, features_do_without_a_rollout, answers_can_be_read)
