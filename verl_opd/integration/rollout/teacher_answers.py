"""Each answer as each of its teachers reads it: in the student's tokens, or in its own."""

from collections.abc import Mapping
from typing import Any

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.token_bytes import Unspellable
from verl_opd.teachers.client import off_the_event_loop
from verl_opd.teachers.reply import TeacherError


class TeacherAnswers:
    def __init__(self, spec: RunSpec, pairs: dict[int, VocabularyPair]) -> None:
        self._spec, self._pairs = spec, pairs

    async def ids(self, prompt_lengths: Mapping[int, int], output: Any) -> dict[int, list[int]]:
        """By teacher. Masks the tokens that any of them has nothing for. Raises TeacherError if one cannot read it."""
        by_bytes, answer = [index for index in prompt_lengths if index in self._pairs], list(output.response_ids)
        found = {index: [] if index in by_bytes else answer for index in prompt_lengths}
        if by_bytes and any(output.response_mask):
            if not all(output.response_mask):
                raise UserError(
                    f"An episode has several turns, which {self._spec.teachers[by_bytes[0]].named} cannot follow by "
                    "bytes. Use a teacher with the student's tokenizer."
                )
            spellings = [self._pairs[index].student.of for index in by_bytes]
            mask = [int(all(of[token] for of in spellings)) for token in answer]
            found |= {index: await self._retokenized(index, answer, mask) for index in by_bytes}
            output.response_mask = mask
        for index, ids in found.items():
            self._require_room(index, prompt_lengths[index] + len(ids))
        return found

    def _require_room(self, index: int, length: int) -> None:
        teacher, limit = self._spec.teachers[index], self._spec.teacher_models[index].most_tokens
        if teacher.prompt_spec.keys_in_use and limit and length > limit:
            key = teacher.setting("inference.max_model_len")
            way_out = f"Raise {key}, shorten" if teacher.placement.in_pool else "Shorten"
            raise TeacherError(
                f"With {teacher.keys_in_use}, a prompt and its answer have {length:,} tokens, and the teacher can read "
                f"{limit:,}. {way_out} its prompt, or lower data.max_response_length."
            )

    async def _retokenized(self, index: int, answer: list[int], mask: list[int]) -> list[int]:
        """Its tokens must spell just the live ones, so it does not read a token that only another teacher lacks."""
        teacher, pair = self._spec.teachers[index], self._pairs[index]
        read = [token for token, is_live in zip(answer, mask, strict=True) if is_live or not pair.student.of[token]]
        try:
            ids: list[int] = await off_the_event_loop(pair.retokenize, read)
            if not ids:
                raise Unspellable("holds only control tokens that the teacher lacks")
        except Unspellable as error:
            raise TeacherError(f"An answer cannot be put into the tokens of {teacher.named}: it {error}.") from None
        return ids
