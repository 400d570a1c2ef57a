"""A teacher's own tokenizer and processor, for the workers that need it."""

import functools
from typing import Any

from verl.utils import hf_processor, hf_tokenizer
from verl.utils.fs import copy_to_local

from verl_opd.config.spec import RunSpec
from verl_opd.teachers.alignment.calls import Opener
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.token_bytes import read_token_bytes


@functools.cache
def load_tokenizer(model_path: str, trust_remote_code: bool) -> Any:
    return hf_tokenizer(copy_to_local(model_path), trust_remote_code=trust_remote_code)


@functools.cache
def load_processor(model_path: str, trust_remote_code: bool) -> Any:
    return hf_processor(copy_to_local(model_path), trust_remote_code=trust_remote_code)


def vocabulary_pairs(spec: RunSpec, students_tokenizer: Any, trust_remote_code: bool) -> dict[int, VocabularyPair]:
    """By teacher, for those that are compared by bytes."""
    if not spec.byte_teachers:
        return {}
    student, pairs = read_token_bytes(students_tokenizer, spec.student.vocab_size, spec.vocabulary.known_stop_ids), {}
    for index in spec.byte_teachers:
        tokenizer = load_tokenizer(spec.teachers[index].model_path, trust_remote_code)
        summary = spec.teacher_models[index]
        teacher = read_token_bytes(tokenizer, summary.vocab_size, summary.stop_ids)
        pairs[index] = VocabularyPair(student, teacher, [Opener(**each) for each in summary.call_openers])
    return pairs
