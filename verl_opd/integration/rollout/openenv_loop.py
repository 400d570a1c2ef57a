"""An agent loop that plays one episode in an OpenEnv environment."""

import asyncio
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from verl_opd.config.lookups import OPENENV_LOOP
from verl_opd.config.spec import environment_of
from verl_opd.environments.sessions import ActionRejected, Environment, EpisodeTimeout, Session, observation_to_text
from verl_opd.integration.rollout.reports import ADDED_MESSAGES, EVENTS
from verl_opd.user_functions import load_function

_TIMEOUTS, _MALFORMED = "openenv/timeouts", "openenv/malformed_actions"
_MARK = "\ue000"  # stands for the model's turn while the text between turns is rendered


@functools.cache
def _environment(url: str, max_sessions: int, timeout: float) -> Environment:
    """verl builds a new loop for each episode, and the limit on sessions must span them."""
    return Environment(url, max_sessions=max_sessions, timeout=timeout)


@dataclass
class _Episode:
    prompt_ids: list[int] = field(default_factory=list)
    response_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    reward: float = 0.0
    turns: int = 0
    events: Counter[str] = field(default_factory=lambda: Counter({_TIMEOUTS: 0, _MALFORMED: 0}))
    extra_fields: dict[str, Any] = field(default_factory=dict)

    def extend(self, ids: list[int], log_probs: list[float] | None, generated: bool) -> None:
        self.response_ids += ids
        self.mask += [int(generated)] * len(ids)
        self.log_probs += log_probs or [0.0] * len(ids)


@register(OPENENV_LOOP)
class OpenEnvLoop(AgentLoopBase):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._options = env = environment_of(self.config)
        self._environment = _environment(env.url, env.max_sessions, env.timeout)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        episode, messages = _Episode(), list(row["raw_prompt"])
        # Parquet gives every row the keys of all rows, with None for those that it lacks.
        reset = {name: value for name, value in (row.get(self._options.reset_key) or {}).items() if value is not None}
        try:
            async with self._environment.session() as session:
                first = await session.reset(**reset)
                added = [{"role": "user", "content": await self._as_text(first.observation)}]
                episode.extra_fields[ADDED_MESSAGES] = added
                episode.prompt_ids = await self.ct_build_initial_tokens(messages + added)
                if not first.done:
                    await self._play(session, episode, sampling_params)
        except EpisodeTimeout:
            episode.events[_TIMEOUTS] += 1
        version = max(0, row["global_steps"] - 1)
        versions = {"min_global_steps": version, "max_global_steps": version}  # if no turn was played
        return AgentLoopOutput(
            prompt_ids=episode.prompt_ids or [self.tokenizer.eos_token_id],
            response_ids=episode.response_ids,
            response_mask=episode.mask,
            response_logprobs=episode.log_probs if sampling_params["logprobs"] else None,
            reward_score=episode.reward,
            num_turns=2 * episode.turns,
            metrics={},
            extra_fields=versions | episode.extra_fields | {EVENTS: episode.events},
        )

    async def _play(self, session: Session, episode: _Episode, sampling_params: dict[str, Any]) -> None:
        budget, request_id = self.rollout_config.response_length, uuid4().hex
        while True:
            room = budget - len(episode.response_ids)
            output = await self.server_manager.generate(
                request_id,
                prompt_ids=episode.prompt_ids + episode.response_ids,
                sampling_params=sampling_params | {"max_tokens": min(room, self._options.max_turn_tokens or room)},
            )
            episode.extend(output.token_ids, output.log_probs, generated=True)
            episode.turns += 1
            episode.extra_fields.setdefault("min_global_steps", output.extra_fields["min_global_steps"])
            episode.extra_fields["max_global_steps"] = output.extra_fields["max_global_steps"]
            reply = await self._act(session, episode, self.tokenizer.decode(output.token_ids, skip_special_tokens=True))
            if reply is None or episode.turns == self._options.max_turns:
                return
            between = await asyncio.to_thread(self._tokens_between_turns, episode.response_ids[-1:], reply)
            if len(episode.response_ids) + len(between) >= budget:
                return
            episode.extend(between, None, generated=False)

    async def _act(self, session: Session, episode: _Episode, text: str) -> str | None:
        """What the model reads next, or None once the episode is over."""
        try:
            try:
                action = await _call(self._options.action_fn, self._environment.text_to_action, text)
            except ValueError as error:
                raise ActionRejected(f"Invalid action: {error}") from error
            turn = await session.step(action)
        except ActionRejected as rejection:
            episode.events[_MALFORMED] += 1
            return str(rejection)
        episode.reward += turn.reward
        return None if turn.done else await self._as_text(turn.observation)

    async def _as_text(self, observation: dict[str, Any]) -> str:
        return str(await _call(self._options.observation_fn, observation_to_text, observation))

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
