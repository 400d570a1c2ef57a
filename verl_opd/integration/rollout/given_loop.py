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
from verl_opd.training.reports import SEAM


class GivenAnswerLoop(AgentLoopBase):
    """The guards cannot see every row of a custom data set, nor try the template on every row of any."""

    def __init__(self, spec: RunSpec, template: ChatTemplate, **options: Any) -> None:
        super().__init__(**options)
        assert spec.given
        self._column, self._template = spec.given.column, template
        self._answers = ConversationTokenizer(template, spec.vocabulary.own_stop_ids, spec.student.learnable_stop_ids)

    def conversation(self, row: dict[str, Any], configured_tools: list[Any]) -> Conversation:
        try:
            conversation = conversation_of(row["raw_prompt"], row, self._column)
        except BadConversation as error:
            raise _bad_row(f"The answer in the column {self._column} {error}", row["raw_prompt"]) from None
        return replace(conversation, tools=conversation.tools or configured_tools)

    async def run(self, sampling_params: dict[str, Any], *, conversation: Conversation, step: int) -> AgentLoopOutput:
        """It sets the fields that verl's single turn sets, since the rows of a batch must agree on them."""
        media = await self.process_multi_modal_info(conversation.prompt)
        self._assert_mm_supported(bool(media))
        features: dict[str, Any] = {}
        try:
            tokens = await asyncio.to_thread(self._answers.tokens, conversation, self.rollout_config.response_length)
            prompt_ids = tokens.prompt_ids
            if media:
                prompt_ids = await self._with_media(conversation, prompt_ids, media | {"mm_inputs_out": features})
        except CannotCarry as error:
            raise _bad_row(f"The student's chat template {error}", conversation.prompt) from None
        return AgentLoopOutput(
            prompt_ids=prompt_ids if media else self._cap_text_prompt_length(prompt_ids),
            response_ids=tokens.ids,
            response_mask=tokens.mask,
            response_logprobs=[0.0] * len(tokens.ids) if self.rollout_config.calculate_log_probs else None,
            routed_experts=None,
            multi_modal_data=media,
            mm_processor_kwargs=self._get_mm_processor_kwargs(media.get("audios")),
            mm_processor_output=self.build_sglang_video_payload(media.get("videos"), features),
            reward_score=0.0,  # so that no reward is computed
            num_turns=len(conversation.turns) + 1,
            metrics={},
            extra_fields={"min_global_steps": step - 1, "max_global_steps": step - 1, SEAM: tokens.seam},
        )

    async def _with_media(self, conversation: Conversation, prompt_ids: list[int], media: dict[str, Any]) -> list[int]:
        """Only verl knows an image's tokens, and it renders only a rollout's prompt. So that one's end is replaced."""
        messages, tools = conversation.prompt, conversation.tools
        expanded = await self.ct_build_initial_tokens(self._template.for_others(messages), tools or None, **media)
        plain = self._template.encode(prompt_text(self._template, messages, tools))
        shared = shared_length(plain, prompt_ids)
        kept = len(expanded) - (len(plain) - shared)
        if expanded[kept:] != plain[shared:]:
            raise CannotCarry("rewrites what comes before an image once the answer follows")
        return [*expanded[:kept], *prompt_ids[shared:]]


def _bad_row(fault: str, prompt: Any) -> UserError:
    return UserError(f"{fault}, for the prompt {prompt[-1]['content']!r:.80}. Correct or remove that row.")
