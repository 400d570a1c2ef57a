"""An agent loop that plays one episode in an OpenEnv environment."""

import asyncio
import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from verl_opd.chat.turns import prompt_text
from verl_opd.config.lookups import OPENENV_LOOP
from verl_opd.config.spec import EnvironmentSpec, environment_of
from verl_opd.environments.environment import Environment
from verl_opd.environments.failures import ActionRejected, EpisodeFailed, EpisodeTimeout
from verl_opd.environments.health import Address
from verl_opd.environments.session import Session, Turn
from verl_opd.environments.text import observation_to_text
from verl_opd.integration.rollout.prompting import student_template
from verl_opd.integration.rollout.scoring import mark_unscored
from verl_opd.teachers.transcripts import Exchange
from verl_opd.training.reports import ADDED_MESSAGES, ENVIRONMENT_TIMEOUTS, EVENTS, EXCHANGES
from verl_opd.user_functions import load_function

_MALFORMED = "openenv/malformed_actions"
_MARK = "\ue000"  # stands for the model's turn while the text between turns is rendered


@functools.cache
def shared_environment(spec: EnvironmentSpec) -> Environment:
    """verl builds a new loop for each episode, and the limit on sessions must span them."""
    address = Address.of(spec.url, dict(spec.headers_from_env))
    return Environment(address, max_sessions=spec.max_sessions, timeout=spec.timeout, shows_errors=spec.show_errors)


@dataclass
class _Episode:
    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)  # of its steps
    exchanges: list[Exchange] = field(default_factory=list)  # of all turns but the last
    is_done: bool = False
    turns: int = 0
    events: Counter[str] = field(default_factory=lambda: Counter({ENVIRONMENT_TIMEOUTS: 0, _MALFORMED: 0}))
    extra_fields: dict[str, Any] = field(default_factory=dict)

    def extend(self, ids: list[int], log_probs: list[float] | None, generated: bool) -> None:
        self.response_ids += ids
        self.mask += [int(generated)] * len(ids)
        self.log_probs += log_probs or [0.0] * len(ids)

    @property
    def reward(self) -> float | None:
        """None if the environment gives none at all. OpenEnv sends NaN as null, so a last step must give a number."""
        given = [reward for reward in self.rewards if reward is not None]
        if self.is_done and self.rewards[-1] is None:
            return math.nan if given else None
        return float(sum(given))


@register(OPENENV_LOOP)
class OpenEnvLoop(AgentLoopBase):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._openenv = environment_of(self.config)
        self._environment = shared_environment(self._openenv)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        # Parquet gives every row the keys of all rows, with None for those that it lacks.
        reset = {name: value for name, value in (row.get(self._openenv.reset_key) or {}).items() if value is not None}
        play = functools.partial(self._episode, list(row["raw_prompt"]), sampling_params)
        episode = await self._environment.play(reset, play)
        version = max(0, row["global_steps"] - 1)
        versions = {"min_global_steps": version, "max_global_steps": version}  # if no turn was played
        output = AgentLoopOutput(
            prompt_ids=episode.prompt_ids,
            response_ids=episode.response_ids,
            response_mask=episode.mask,
            response_logprobs=episode.log_probs if sampling_params["logprobs"] else None,
            reward_score=episode.reward,
            num_turns=2 * episode.turns,
            metrics={},
            extra_fields=versions
            | episode.extra_fields
            | {EVENTS: episode.events, EXCHANGES: [*episode.exchanges, Exchange()]},
        )
        if episode.reward is None:
            mark_unscored(output)
        return output

    async def _episode(
        self, messages: list[dict[str, Any]], sampling_params: dict[str, Any], session: Session, first: Turn
    ) -> _Episode:
        added = [{"role": "user", "content": await self._as_text(first.observation)}]
        prompt_ids = await asyncio.to_thread(self._whole_prompt, messages + added)
        if len(prompt_ids) > (limit := self.rollout_config.prompt_length):
            raise EpisodeFailed(
                f"A prompt and its first observation have {len(prompt_ids):,} tokens, and "
                f"data.max_prompt_length={limit}. Raise that, or shorten the observation in openenv.observation_fn."
            )
        episode = _Episode(prompt_ids, extra_fields={ADDED_MESSAGES: added})
        try:
            if not first.done:
                await self._play(session, episode, sampling_params)
        except EpisodeTimeout:
            episode.events[ENVIRONMENT_TIMEOUTS] += 1
        return episode

    def _whole_prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The loop's own methods would cut the start off a long prompt."""
        if self.continuous_token_builder:
            return list(self.continuous_token_builder.build_initial_tokens(messages))
        template = student_template(self)  # verl 0.9.0 has no builder unless it is asked for one
        return template.encode(prompt_text(template, messages, []))

    async def _play(self, session: Session, episode: _Episode, sampling_params: dict[str, Any]) -> None:
        budget, request_id = self.rollout_config.response_length, uuid4().hex
        while True:
            room = budget - len(episode.response_ids)
            output = await self.server_manager.generate(
                request_id,
                prompt_ids=episode.prompt_ids + episode.response_ids,
                sampling_params=sampling_params | {"max_tokens": min(room, self._openenv.max_turn_tokens or room)},
            )
            episode.extend(output.token_ids, output.log_probs, generated=True)
            episode.turns += 1
            episode.extra_fields.setdefault("min_global_steps", output.extra_fields["min_global_steps"])
            episode.extra_fields["max_global_steps"] = output.extra_fields["max_global_steps"]
            reply = await self._act(session, episode, self.tokenizer.decode(output.token_ids, skip_special_tokens=True))
            if reply is None or episode.turns == self._openenv.max_turns:
                return
            between = await asyncio.to_thread(self._tokens_between_turns, episode.response_ids[-1:], reply)
            if len(episode.response_ids) + len(between) >= budget:
                return
            episode.extend(between, None, generated=False)
            episode.exchanges.append(Exchange(replies=[{"role": "user", "content": reply}]))

    async def _act(self, session: Session, episode: _Episode, text: str) -> str | None:
        """What the model reads next, or None once the episode is over."""
        try:
            try:
                action = await _call(self._openenv.action_fn, self._environment.text_to_action, text)
            except ValueError as error:
                raise ActionRejected(f"Invalid action: {error}") from error
            turn = await session.step(action)
        except ActionRejected as rejection:
            episode.events[_MALFORMED] += 1
            return str(rejection)
        episode.rewards.append(turn.reward)
        episode.is_done = turn.done
        return None if turn.done else await self._as_text(turn.observation)

    async def _as_text(self, observation: dict[str, Any]) -> str:
        return str(await _call(self._openenv.observation_fn, observation_to_text, observation))

    def _tokens_between_turns(self, last_token: list[int], observation: str) -> list[int]:
        """Closes the model's turn, shows the observation and opens the next turn. Nothing earlier is encoded again."""
        roles = (("user", "."), ("assistant", _MARK), ("user", observation))
        text = self.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in roles],
            add_generation_prompt=True,
            tokenize=False,
            **self.apply_chat_template_kwargs,
        )
        ids = self.tokenizer.encode(text.partition(_MARK)[2], add_special_tokens=False)
        return ids[1:] if ids[:1] == last_token else ids  # the model may have closed its turn itself


async def _call(name: str | None, default: Callable[[Any], Any], argument: Any) -> Any:
    """Users' functions may block, and so may importing them."""
    result = await asyncio.to_thread(lambda: (load_function(name) if name else default)(argument))
    return await result if inspect.isawaitable(result) else result
