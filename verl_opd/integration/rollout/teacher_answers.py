"""Each answer as each of its teachers reads it: in the student's tokens, or in its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from verl_opd.chat.turns import CannotCarry
from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.rollout.teacher_prompts import Context, Prompt, TeacherPrompts
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.spans import Span
from verl_opd.teachers.alignment.token_bytes import Unspellable
from verl_opd.teachers.client import off_the_event_loop
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.transcripts import Transcript, located


@dataclass(frozen=True)
class Read:
    ids: list[int]
    spans: list[Span] = field(default_factory=list)  # if it is compared by bytes


class TeacherAnswers:
    def __init__(self, spec: RunSpec, pairs: dict[int, VocabularyPair], prompts: TeacherPrompts) -> None:
        self._spec, self._pairs, self._prompts = spec, pairs, prompts

    async def of(self, prompts: Mapping[int, Prompt], output: Any, context: Context) -> dict[int, Read]:
        """By teacher. Masks the tokens that any of them has nothing for. Raises TeacherError if one cannot read it."""
        by_bytes = {index: prompt for index, prompt in prompts.items() if index in self._pairs}
        found = {index: Read([] if index in by_bytes else list(output.response_ids)) for index in prompts}
        if by_bytes and any(output.response_mask):
            found |= await off_the_event_loop(self._retokenized, by_bytes, output, context)
        for index, read in found.items():
            self._require_room(index, len(prompts[index].ids) + len(read.ids))
            if prompts[index].inputs and self._spec.teacher_models[index].image_token_id in read.ids:
                raise TeacherError(f"An answer holds the token that {self._spec.teachers[index].named} has for images.")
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

    def _retokenized(self, prompts: Mapping[int, Prompt], output: Any, context: Context) -> dict[int, Read]:
        """Each one's spans must spell just the live tokens, so none reads a token that only another lacks."""
        answer, index, own = list(output.response_ids), next(iter(prompts)), self._prompts
        if (exchanges := located(context.exchanges, output.response_mask)) is None:
            raise UserError(
                f"Your agent loop has played several turns, which {self._spec.teachers[index].named} cannot follow by "
                "bytes. Use verl's tool loop or OpenEnv, or a teacher with the student's tokenizer."
            )
        spellings, found = [self._pairs[each].student.of for each in prompts], {}
        is_spelt = [all(of[token] for of in spellings) for token in answer]
        mask = [int(is_live and spelt) for is_live, spelt in zip(output.response_mask, is_spelt, strict=True)]
        try:
            if not any(mask):
                raise Unspellable("holds only control tokens that the teacher lacks")
            for index, prompt in prompts.items():
                reader = self._pairs[index], own.tokenizers[index], own.templates[index], own.students
                transcript = Transcript(*reader, prompt.messages, context.tools, answer, exchanges)
                found[index] = Read(*transcript.read(mask, is_spelt))
        except Unspellable as error:
            named = self._spec.teachers[index].named
            raise TeacherError(f"An answer cannot be put into the tokens of {named}: it {error}.") from None
        except CannotCarry as error:
            named = self._spec.teachers[index].named
            raise TeacherError(f"For an episode, the chat template of {named} {error}.") from None
        output.response_mask = mask
        return found
