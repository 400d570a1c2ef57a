"""Chooses whether a teacher is compared by ids or by bytes, and refuses what bytes cannot serve."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, Caution, Findings, Note, Refusal
from verl_opd.config.guards.prompt_rules import first_rows_of
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import Teacher, setting_of
from verl_opd.config.wording import override
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.token_bytes import UnknownBytes, Unspellable, read_token_bytes

_SAME_FAMILY = "to a model with the student's tokenizer"


def alignments_are_chosen(config: DictConfig, facts: Facts) -> Findings:
    if not (student := facts.student):
        return
    for name, teacher_files in facts.teacher_files.items():
        key, entry = setting_of(name, "alignment"), config.distillation.teacher_models[name]
        if teacher_files is student:
            if entry.alignment == "bytes":
                yield Refusal(f"{key}=bytes, but this teacher is the student itself. Set {key}=auto.")
            continue
        difference, one_sided = _compare_ids(student.tokenizer, teacher_files.tokenizer)
        if difference and entry.alignment == "ids":
            yield Refusal(
                f"{setting_of(name, 'model_path')}={entry.model_path} and {MODEL}.path have different tokenizers: "
                f"{difference}. {key}=ids compares tokens by id, so set {key}=auto."
            )
        elif difference or entry.alignment == "bytes":
            _learn_for_bytes(teacher_files, student)
            facts.tokenizer_differences[name] = difference
        elif one_sided:
            facts.one_sided_tokens[name] = one_sided


def added_tokens_are_known_to_both(config: DictConfig, facts: Facts) -> Findings:
    for teacher, teacher_files, student in facts.teachers_with_files():
        if not (tokens := facts.one_sided_tokens.get(teacher.name)):
            continue
        key, known = teacher.setting("alignment"), student.tokenizer.get_added_vocab()
        written = [token for token in tokens if token not in known and token in str(teacher_files.chat_template)]
        is_chosen = config.distillation.teacher_models[teacher.name].alignment != "auto" or facts.checkpoint
        if written and not (is_chosen or config.trainer.val_only):
            yield Refusal(
                f"{teacher.named} writes {written[0]}, which the student's tokenizer lacks, so the student would learn "
                f"an id that it cannot spell. Set {override(f'{MODEL}.tokenizer_path', teacher.model_path)}, or "
                f"{key}=bytes; or {key}=ids if it never writes that here."
            )
        else:
            yield Caution(f"{len(tokens)} added tokens are known to only one of the student and {teacher.model_path}.")


def _compare_ids(students: Any, teachers: Any) -> tuple[str | None, list[str]]:
    """How they differ, if by more than added tokens that only one has; and the tokens that only one has."""
    ours, theirs = ({number: token for token, number in each.get_vocab().items()} for each in (students, teachers))
    added = {*students.added_tokens_decoder, *teachers.added_tokens_decoder}
    one_sided = ours.keys() ^ theirs.keys()
    clash = min({i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]} | (one_sided - added), default=None)
    if clash is None:
        return None, [ours.get(number) or theirs[number] for number in sorted(one_sided)]
    return f"id {clash} is {theirs.get(clash)!r} for one and {ours.get(clash)!r} for the other", []


def _learn_for_bytes(teacher_files: ModelFiles, student: ModelFiles) -> None:
    """A token at which either model stops is a stop token of the other too, if that has one of the same name."""
    names = {
        name
        for each in (teacher_files, student)
        for name in each.tokenizer.convert_ids_to_tokens(each.summary.stop_ids)
    }

    def stops(files: ModelFiles) -> set[int]:
        named = {number for number, token in files.tokenizer.added_tokens_decoder.items() if token.content in names}
        return {number for number in named if number < files.summary.vocab_size} | set(files.summary.stop_ids)

    def as_end_of_turn(number: int) -> tuple[bool, bool, int]:
        name = str(teacher_files.tokenizer.convert_ids_to_tokens(number))
        return name not in str(teacher_files.chat_template), number != teacher_files.tokenizer.eos_token_id, number

    teacher_files.learn(
        by_bytes=True,
        stop_ids=sorted(stops(teacher_files), key=as_end_of_turn),
        students_stop_ids=sorted(stops(student)),
    )


def byte_teachers(facts: Facts) -> Iterator[tuple[Teacher, ModelFiles, ModelFiles]]:
    return (each for each in facts.teachers_with_files() if each[0].by_bytes)


def bytes_are_known(config: DictConfig, facts: Facts) -> Findings:
    for teacher, teacher_files, student in byte_teachers(facts):
        if not teacher_files.summary.stop_ids:
            yield Refusal(f"{teacher.named} has no stop token. Give its tokenizer an eos_token.")
        sides = []
        for name, files, stop_ids in (
            (f"{MODEL}.path", student, teacher_files.summary.students_stop_ids),
            (teacher.setting("model_path"), teacher_files, teacher_files.summary.stop_ids),
        ):
            try:
                sides.append(read_token_bytes(files.tokenizer, files.summary.vocab_size, stop_ids))
            except UnknownBytes as error:
                why, remedy = f"{teacher.setting('alignment')}=bytes", f"{teacher.setting('alignment')}=auto"
                if difference := facts.tokenizer_differences[teacher.name]:
                    why = f"{teacher.named} and {MODEL}.path have different tokenizers: {difference}"
                    remedy = f"{teacher.setting('model_path')} {_SAME_FAMILY}"
                yield Refusal(
                    f"{why}. They cannot be compared by bytes: the tokenizer of {name} {error}. Set {remedy}."
                )
                break
        else:
            if (pair := VocabularyPair(sides[0], sides[1])).has_same_tokens:
                facts.with_the_students_tokens.add(teacher.name)
            share = _one_to_one_share(pair, teacher, config, facts)
            yield Note("bytes", f"{teacher.name} is compared on the texts that both write, at temperature 1{share}")


def _one_to_one_share(pair: VocabularyPair, teacher: Teacher, config: DictConfig, facts: Facts) -> str:
    rows, tokens, matched = [], 0, 0
    with suppress(Exception):  # the rules for prompts name the cause
        rows = list(first_rows_of(teacher, config, facts))
    for text in (message.get("content") for row in rows for message in row["raw_prompt"]):
        with suppress(Unspellable):
            ids = pair.student.tokens.encode(text.encode(errors="replace")) if isinstance(text, str) else []
            tokens += len(ids)
            matched += pair.one_to_one(ids)
    return f"; in the first {len(rows)} prompts, {matched / tokens:.0%} of the tokens are one-to-one" if tokens else ""


def stop_tokens_are_one(config: DictConfig, facts: Facts) -> Findings:
    for teacher, _, _ in () if config.distillation.merge_stop_tokens else byte_teachers(facts):
        yield Refusal(
            f"{teacher.named} is compared by bytes, which takes all stop tokens as one. "
            "Set distillation.merge_stop_tokens=true."
        )


RULES = (
    added_tokens_are_known_to_both,
    stop_tokens_are_one,
)
