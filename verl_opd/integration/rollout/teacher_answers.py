"""Each answer as its teacher reads it: in the student's tokens, or in its own."""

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

    async def ids(self, index: int, output: Any, prompt_length: int) -> list[int]:
        """Masks the tokens that the teacher has nothing for. Raises TeacherError if it cannot read the answer."""
        teacher, limit = self._spec.teachers[index], self._spec.teacher_models[index].most_tokens
        ids = list(output.response_ids)
        if teacher.by_bytes:
            ids = await self._retokenized(index, output) if any(output.response_mask) else []
        if teacher.prompt_spec.keys_in_use and limit and (length := prompt_length + len(ids)) > limit:
            key = teacher.setting("inference.max_model_len")
            way_out = f"Raise {key}, shorten" if teacher.placement.in_pool else "Shorten"
            raise TeacherError(
                f"With {teacher.keys_in_use}, a prompt and its answer have {length:,} tokens, and the teacher can read "
                f"{limit:,}. {way_out} its prompt, or lower data.max_response_length."
            )
        return ids

    async def _retokenized(self, index: int, output: Any) -> list[int]:
        teacher, pair = self._spec.teachers[index], self._pairs[index]
        if not all(output.response_mask):
            raise UserError(
                f"An episode has several turns, which {teacher.named} cannot follow by bytes. "
                "Use a teacher with the student's tokenizer."
            )
        try:
            ids = await off_the_event_loop(pair.retokenize, output.response_ids)
            if not ids:
                raise Unspellable("holds only control tokens that the teacher lacks")
        except Unspellable as error:
            raise TeacherError(f"An answer cannot be put into the tokens of {teacher.named}: it {error}.") from None
        output.response_mask = [int(bool(pair.student.of[token])) for token in output.response_ids]
        return ids
