"""Reads every given answer, tries the template on some, and shows in the plan what will be trained."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from omegaconf import DictConfig

from verl_opd.chat.thoughts import leading_thought
from verl_opd.chat.tokens import ConversationTokenizer, Tokens
from verl_opd.chat.turns import THOUGHTS, CannotCarry
from verl_opd.config.given import GivenAnswers, given_answers_of
from verl_opd.config.guards.conversation_rules import (
    ANOTHER_TEMPLATE,
    Faults,
    Novelty,
    named_row,
    rows_of,
    students_template,
)
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Caution, Findings, Note, Refusal
from verl_opd.config.spec import shared_vocabulary
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import both_ends
from verl_opd.data.given_answers import Conversation, conversation_of, read_prompt
from verl_opd.data.messages import BadConversation
from verl_opd.data.records import TOOLS_COLUMN, stopped_column

_KEYS, _DATA = "distillation.off_policy", "data.train_files"
_LIMIT = "data.max_response_length"
_MOST_TOKENIZED = 500  # of the answers that may be too long; at 20,000 tokens each, some twenty seconds
_SHOWN_AT_EACH_END = 60  # characters of each trained or untrained stretch
_MOST_STRETCHES = 8


@dataclass
class _Survey:
    rows: int = 0
    unfinished: int = 0
    may_be_cut: list[int] = field(default_factory=list)
    to_try: list[int] = field(default_factory=list)
    faults: Faults = field(default_factory=Faults)


def answers_can_be_read(config: DictConfig, facts: Facts) -> Findings:
    given, dataset = given_answers_of(config, facts.objective), facts.datasets.get(_DATA)
    if not given or dataset is None or not len(dataset):
        return
    table = facts.tables.get(_DATA)
    columns = list(dataset[0]) if table is None else table.column_names
    if given.column not in columns:
        yield Refusal(
            f"{_DATA} has no column {_KEYS}.response_key={given.column}; it has {', '.join(columns)}. Write it with "
            f"`verl-opd generate` or `verl-opd prepare --response COLUMN`, or set {_KEYS}.response_key."
        )
        return
    survey = _surveyed(config, facts, given)
    yield from survey.faults.refusals()
    if survey.rows and not survey.faults and len(facts.teacher_files) == len(facts.teachers):
        yield from _tried(config, facts, given, survey)


def _columns(config: DictConfig, given: GivenAnswers) -> set[str]:
    return {given.column, stopped_column(given.column), TOOLS_COLUMN, config.distillation.teacher_key}


def _surveyed(config: DictConfig, facts: Facts, given: GivenAnswers) -> _Survey:
    survey, novelty, teachers, has_images = _Survey(), Novelty(), facts.teachers, facts.has_media(config)
    limit, routing = config.actor_rollout_ref.rollout.response_length, config.distillation.teacher_key
    for number, (prompt, row) in enumerate(rows_of(config, facts, _DATA, _columns(config, given))):
        survey.rows += 1
        try:
            conversation = conversation_of(prompt, row, given.column)
        except BadConversation as error:
            fault: tuple[str, str] | None = str(error), "Correct or remove such rows"
        else:
            routed = [each for each in teachers if given.are_taught and each.fits(row.get(routing))]
            fault = _conflict(conversation, prompt, routed, has_images)
            thought = leading_thought(conversation.turns[-1]["content"])
            survey.unfinished += not conversation.has_stopped or bool(thought and thought.answer is None)
            if (conversation.most_tokens or limit + 1) > limit:
                survey.may_be_cut.append(number)
            messages = [*conversation.prompt, *conversation.turns]
            if novelty.picks(number, messages, bool(conversation.tools), conversation.has_stopped):
                survey.to_try.append(number)
        if fault:
            where = named_row(_DATA, number, prompt)
            survey.faults.add(f"With {_KEYS}.response_key={given.column}, the answer in {where}, {fault[0]}", fault[1])
    return survey


def _conflict(
    conversation: Conversation, prompt: Any, teachers: list[Teacher], has_images: bool
) -> tuple[str, str] | None:
    as_text = "Give only the last answer, as text"
    roles = [turn["role"] for turn in conversation.turns]
    if ("assistant",) * 2 in pairwise(roles) and (teacher := next((each for each in teachers if each.by_bytes), None)):
        return f"has two turns of the assistant in a row, which {teacher.named} cannot follow by bytes", "Join them"
    if has_images and conversation.prompt[: len(prompt)] != read_prompt(prompt):
        return "is a whole conversation, which takes the place of the prompt and of its images", as_text
    teacher = next((each for each in teachers if each.prompt_spec.prompt_key), None)
    if len(conversation.prompt) != len(prompt) and teacher:
        return f"begins within the prompt, which {teacher.setting('prompt_key')} replaces", as_text
    return None


def _tried(config: DictConfig, facts: Facts, given: GivenAnswers, survey: _Survey) -> Findings:
    if not (facts.student and (template := students_template(config, facts))):
        return
    student, limit = facts.student.summary, config.actor_rollout_ref.rollout.response_length
    summaries = [files.summary for files in facts.teacher_files.values()]
    stop_ids = shared_vocabulary(config, student, summaries, facts.teachers).known_stop_ids
    answers = ConversationTokenizer(template, stop_ids, student.learnable_stop_ids)
    long_ones = set(survey.may_be_cut[:: -(-len(survey.may_be_cut) // _MOST_TOKENIZED) or 1])
    numbers, counts, shown = sorted({*long_ones, *survey.to_try}), Counter[str](), None
    found = rows_of(config, facts, _DATA, _columns(config, given), numbers)
    for number, (prompt, row) in zip(numbers, found, strict=True):
        try:
            tokens = answers.tokens(conversation_of(prompt, row, given.column), limit)
        except CannotCarry as error:
            where = named_row(_DATA, number, prompt)
            survey.faults.add(f"For the answer in {where}, the student's chat template {error}", ANOTHER_TEMPLATE)
            continue
        counts.update(tokens.left_out)
        counts["cut"] += tokens.is_cut and number in long_ones
        counts["departs"] += not tokens.seam.follows_prompt
        shown = shown or f"row {number + 1:,}, between ⟦ and ⟧: {_marked(template.tokenizer, tokens)}"
    yield from survey.faults.refusals()
    if survey.faults:
        return
    cut = round(counts.pop("cut") * len(survey.may_be_cut) / max(1, len(long_ones)))
    about, first = "about " * (len(long_ones) < len(survey.may_be_cut)), "the first " * (_DATA not in facts.tables)
    when = "at every step" if given.steps is None else f"up to step {given.steps:,}"
    ending = template.tokenizer.convert_ids_to_tokens(answers.stop_id)
    text = f"{given.share * 100:g}% of the prompts train on the column {given.column} and {ending!r}, {when}"
    text += f"; {about}{cut:,} of {first}{survey.rows:,} answers will be cut at {limit:,} tokens"
    text += f"; {survey.unfinished:,} did not stop, and get no stop token" if survey.unfinished else ""
    yield Note("given", text + ("; no teacher reads them" if facts.teachers and not given.are_taught else ""))
    yield Note("trains", str(shown))
    yield from _rewritten(counts, len(numbers))
    if 2 * cut > survey.rows and facts.is_left_at(_LIMIT, base_defaults()["data"]["max_response_length"]):
        yield Refusal(
            f"Most given answers are longer than the default {_LIMIT}, so they would be cut, and not teach stopping. "
            f"Raise it; or set {_LIMIT}={limit} if that is meant."
        )
    elif 2 * cut > survey.rows:
        yield Caution("Most given answers are cut, so they will not teach stopping. Raise data.max_response_length.")


def _rewritten(counts: Counter[str], tried: int) -> Findings:
    if departing := counts.pop("departs"):
        yield Note(
            "template",
            f"in {departing:,} of {tried:,} rows tried, it begins the first answer otherwise than a rollout's prompt "
            "does, such as without an open thought",
        )
    for kind, count in counts.items():
        remedy = " To train on them all, give each turn a row of its own, and have the template think."
        yield Caution(
            f"In {count:,} of {tried:,} rows tried, the student's chat template leaves out {kind}, so those are not "
            f"trained.{remedy * (kind == THOUGHTS)}"
        )


def _marked(tokenizer: Any, tokens: Tokens) -> str:
    pairs = [*((token, 0) for token in tokens.prompt_ids), *zip(tokens.ids, tokens.mask, strict=True)]
    stretches = []
    for is_trained, stretch in groupby(pairs, key=lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in stretch], clean_up_tokenization_spaces=False)
        text = both_ends(text, _SHOWN_AT_EACH_END)
        stretches.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(stretches[:_MOST_STRETCHES]) + " …" * (len(stretches) > _MOST_STRETCHES)
