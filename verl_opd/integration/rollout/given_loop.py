"""An agent loop that samples nothing: its output is the answer that the row holds."""

import asyncio
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from verl_opd.config.spec import RunSpec
from verl_opd.data.given_answers import AnswerTokenizer, BadAnswer, Conversation, conversation_of
from verl_opd.errors import UserError


class GivenAnswerLoop(AgentLoopBase):
    def __init__(self, spec: RunSpec, tools: list[Any], **options: Any) -> None:
        super().__init__(**options)
        assert spec.given
        self._column = spec.given.column
        self._tools = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools]
        template_options: Any = OmegaConf.to_container(self.data_config.apply_chat_template_kwargs, resolve=True)
        self._answers = AnswerTokenizer(self.tokenizer, template_options, spec.vocabulary.own_stop_ids)

    def conversation(self, row: dict[str, Any]) -> Conversation:
        """The guards cannot see every row of a custom data set."""
        try:
            return conversation_of(row["raw_prompt"], row, self._column)
        except BadAnswer as error:
            raise UserError(
                f"The answer in the column {self._column} {error}, for the prompt "
                f"{row['raw_prompt'][-1]['content']!r:.80}. Correct or remove that row."
            ) from None

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        """It sets the fields that verl's single turn sets, since the rows of a batch must agree on them."""
        conversation = self.conversation(row)
        media = await self.process_multi_modal_info(conversation.prompt)
        self._assert_mm_supported(bool(media))
        features: dict[str, Any] = {}
        tools = self._tools if row["agent_name"] == "tool_agent" else None
        prompt_ids = await self.ct_build_initial_tokens(conversation.prompt, tools, **media, mm_inputs_out=features)
        tokens = await asyncio.to_thread(self._answers.tokens, conversation, self.rollout_config.response_length)
        version = row["global_steps"] - 1
        return AgentLoopOutput(
            prompt_ids=prompt_ids,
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
            extra_fields={"min_global_steps": version, "max_global_steps": version},
        )
