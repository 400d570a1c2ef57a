"""An agent loop that samples nothing: its output is the answer that the row holds."""

import asyncio
from dataclasses import replace
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from verl_opd.chat.prefixes import shared_length
from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import ConversationTokenizer
from verl_opd.chat.turns import CannotCarry, prompt_text
from verl_opd.config.spec import RunSpec
from verl_opd.data.given_answers import Conversation, conversation_of
from verl_opd.data.messages import BadConversation
from verl_opd.errors import UserError
from verl_opd.integration.rollout.prompting import cut_to_fit
from verl_opd.teachers.transcripts import given_exchanges
from verl_opd.training.reports import EXCHANGES


class GivenAnswerLoop(AgentLoopBase):
    """The guards cannot see every row of a custom data set, nor try the template on every row of any."""

    def __init__(self, spec: RunSpec, template: ChatTemplate, **options: Any) -> None:
        super().__init__(**options)
        assert spec.given
        self._column, self._template = spec.given.column, template
        self._answers = ConversationTokenizer(template, spec.vocabulary.known_stop_ids, spec.student.learnable_stop_ids)

    def conversation(self, row: dict[str, Any], configured_tools: list[Any]) -> Conversation:
        try:
            conversation = conversation_of(row["raw_prompt"], row, self._column)
        except BadConversation as error:
            raise _bad_row(f"The answer in the column {self._column} {error}", row["raw_prompt"]) from None
        return replace(conversation, tools=conversation.tools or configured_tools)

    async def run(self, sampling_params: dict[str, Any], *, conversation: Conversation, step: int) -> AgentLoopOutput:
        """It sets the fields that verl's single turn sets, since the rows of a batch must agree on them."""
        media = await self.process_multi_modal_info(conversation.prompt)
        video_payload = None
        try:
            tokens = await asyncio.to_thread(self._answers.tokens, conversation, self.rollout_config.response_length)
            prompt_ids = tokens.prompt_ids
            if media:
                expanded, video_payload = await self._rollout_prompt(conversation, media)
                prompt_ids = self._with_media(conversation, prompt_ids, expanded)
        except CannotCarry as error:
            raise _bad_row(f"The student's chat template {error}", conversation.prompt) from None
        return AgentLoopOutput(
            prompt_ids=prompt_ids if media else cut_to_fit(prompt_ids, self),
            response_ids=tokens.ids,
            response_mask=tokens.mask,
            response_logprobs=[0.0] * len(tokens.ids) if self.rollout_config.calculate_log_probs else None,
            routed_experts=None,
            multi_modal_data=media,
            mm_processor_kwargs=self._processor_options(has_sound="audios" in media),
            mm_processor_output=video_payload,  # an older verl has no such field, and ignores it
            reward_score=0.0,  # so that no reward is computed
            num_turns=len(conversation.turns) + 1,
            metrics={},
            extra_fields={
                "min_global_steps": step - 1,
                "max_global_steps": step - 1,
                EXCHANGES: given_exchanges(conversation, tokens),
            },
        )

    async def _rollout_prompt(self, conversation: Conversation, media: dict[str, Any]) -> tuple[list[int], Any]:
        """With a video's features for SGLang, if verl keeps them."""
        prompt = self._template.for_others(conversation.prompt), conversation.tools or None
        if not self.continuous_token_builder:  # verl 0.9.0
            return await self.apply_chat_template(*prompt, **media), None
        if not self.continuous_token_builder.supports_multimodal():
            raise _bad_row("verl cannot show this student an image, video or sound", conversation.prompt)
        if not hasattr(self, "build_sglang_video_payload"):  # the main of August 2026
            return await self.ct_build_initial_tokens(*prompt, **media), None
        features: dict[str, Any] = {}
        expanded = await self.ct_build_initial_tokens(*prompt, **media, mm_inputs_out=features)
        return expanded, self.build_sglang_video_payload(media.get("videos"), features)

    def _processor_options(self, has_sound: bool) -> dict[str, Any]:
        extractor = getattr(self.processor, "feature_extractor", None) if has_sound else None
        rate = getattr(extractor, "sampling_rate", None)
        return ({"sampling_rate": int(rate)} if rate else {}) | dict(self.mm_processor_kwargs or {})

    def _with_media(self, conversation: Conversation, prompt_ids: list[int], expanded: list[int]) -> list[int]:
        """Only verl knows an image's tokens, and it renders only a rollout's prompt. So that one's end is replaced."""
        plain = self._template.encode(prompt_text(self._template, conversation.prompt, conversation.tools))
        shared = shared_length(plain, prompt_ids)
        kept = len(expanded) - (len(plain) - shared)
        if expanded[kept:] != plain[shared:]:
            raise CannotCarry("rewrites what comes before an image once the answer follows")
        return [*expanded[:kept], *prompt_ids[shared:]]


def _bad_row(fault: str, prompt: Any) -> UserError:
    return UserError(f"{fault}, for the prompt {prompt[-1]['content']!r:.80}. Correct or remove that row.")
