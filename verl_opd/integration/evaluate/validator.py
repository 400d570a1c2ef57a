"""The Ray actor that plays one model's validation episodes, with verl's own agent loops and reward manager."""

import asyncio
import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import ray
from omegaconf import DictConfig
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

from verl_opd.config.lookups import TOOL_LOOP, agent_loop_of, uses_openenv
from verl_opd.config.spec import environment_of
from verl_opd.config.teachers import Teacher
from verl_opd.errors import UserError, first_line, original_error
from verl_opd.integration.evaluate.answers import Answer, AnswerId
from verl_opd.integration.evaluate.repeats import source_of
from verl_opd.integration.evaluate.served import ServedClient
from verl_opd.integration.registries.user_libraries import import_user_libraries
from verl_opd.integration.rollout.prompting import row_for_its_loop, student_template, tool_schemas, tools_shown
from verl_opd.integration.rollout.reward_actor import RewardManager
from verl_opd.integration.rollout.scoring import UNSCORED, EpisodeScorer, complete, mark_unscored, metrics_of_the_scored
from verl_opd.integration.rollout.teacher_prompts import Context
from verl_opd.integration.rollout.tool_loop import RECORDED_TOOL_LOOP
from verl_opd.integration.standalone.engines import Engines, requests_in_flight
from verl_opd.rewards.failures import RewardFailed
from verl_opd.runs.scores import SourceScores
from verl_opd.services.outages import until_one_fails, watch_for_outages
from verl_opd.teachers.transcripts import Exchange
from verl_opd.teachers.writing import UrlWriter
from verl_opd.training.reports import EXCHANGES
from verl_opd.training.rollout_watch import VALIDATION_FAILURES


@dataclass(frozen=True)
class _Episode:
    source: str
    uid: str
    values: dict[str, Any]  # the reward, and whatever else its function returned
    turns: int
    length: int
    is_truncated: bool
    failure: str | None  # of its reward
    answer: Answer | None = None  # if the teachers are to read it

    @property
    def score(self) -> float | None:
        """As in verl's val-core, an accuracy goes before the reward."""
        return None if UNSCORED in self.values else float(self.values.get("acc", self.values["reward"]))


class _Worker(AgentLoopWorker):
    def __init__(
        self,
        config: DictConfig,
        client: Any,
        stop_ids: list[int],
        reward_workers: list[Any],
        kept: Collection[AnswerId],
    ) -> None:
        super().__init__(config, client, {}, reward_workers)
        self._stop_ids, self._template = stop_ids, student_template(self)
        self._scorer = EpisodeScorer(self, trains_on_rewards=False)
        self._kept, self._tools_of_rows = kept, dict[str, list[Any]]()
        self._records_tools = bool(kept) and any(each.by_bytes for each in config.verl_opd.facts.teachers.values())

    async def play(self, row: dict[str, Any], session: int) -> _Episode:
        settings = self.rollout_config.val_kwargs
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": settings.top_k}
        sampling |= {"repetition_penalty": 1.0, "logprobs": False}
        if not self.rollout_config.ignore_eos:
            sampling["stop_token_ids"] = self._stop_ids
        trajectory = {"step": 0, "sample_index": row.get("index", 0), "rollout_n": session, "validate": True}
        # A prompt's answers must not share what an agent loop or a reward may write into, such as `extra_info`.
        row = {"global_steps": 0} | copy.deepcopy(row) | {"agent_name": agent_loop_of(row, self.config)}
        self._tools_of_rows[row["uid"]] = tools_shown(row, tool_schemas(self))
        row = row_for_its_loop(row, self._template)
        if self._records_tools and row["agent_name"] == TOOL_LOOP:
            row["agent_name"] = RECORDED_TOOL_LOOP
        episode: _Episode = await self._run_agent_loop(sampling, trajectory, trace=False, session_id=session, **row)
        return episode

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **row: Any) -> _Episode:
        outputs = output if isinstance(output, list) else [output]
        for each in outputs:
            complete(each, self._stop_ids, has_log_probs=False)
        tools, last, failure = self._tools_of_rows[row["uid"]], outputs[-1], None
        contexts = [Context(tools, each.extra_fields.pop(EXCHANGES, [Exchange()])) for each in outputs]
        try:
            await self._scorer.score(outputs, row)
        except RewardFailed as error:
            mark_unscored(last)
            failure = str(error)
        episode = _Episode(
            source=source_of(row),
            uid=row["uid"],
            values={"reward": float(last.reward_score)} | last.extra_fields["reward_extra_info"],
            turns=last.num_turns,
            length=sum(sum(each.response_mask) for each in outputs),
            is_truncated=last.extra_fields["truncated"],
            failure=failure,
        )
        if (row["uid"], row["session_id"]) not in self._kept:
            return episode
        text = self.tokenizer.decode(outputs[0].response_ids, skip_special_tokens=True)
        shown = None if failure else episode.values | {"text": text}
        return replace(episode, answer=Answer(row, list(zip(outputs, contexts, strict=True)), episode.score, shown))


class Validator(Engines):
    def __init__(self) -> None:
        self._episodes: list[_Episode] = []
        self._failures: list[str] = []
        self._notices: list[str] = []

    async def progress(self) -> tuple[int, list[str]]:
        notices, self._notices[:] = list(self._notices), []
        return len(self._episodes), notices

    async def validate(
        self,
        config: DictConfig,
        rows: list[dict[str, Any]],
        stop_ids: list[int],
        served: Teacher | None,
        kept: Collection[AnswerId],
    ) -> tuple[dict[str, SourceScores], dict[str, float], str | None, list[Answer]]:
        """The scores, verl's metrics, the last failure of a reward, and the answers that were to be `kept`."""
        import_user_libraries(config.actor_rollout_ref.model.external_lib)
        self._episodes, self._failures = [], []
        rollout, requests = config.actor_rollout_ref.rollout, config.distillation.teacher_requests
        rewards = RewardManager(config).reward_loop_workers  # for each model, since they decode with its tokenizer
        worker = _Worker(config, None if served else self.client, stop_ids, rewards, kept)
        in_flight, deadline = requests_in_flight(config), config.trainer.max_outage_seconds
        services, watchers, server = [], [], None
        if served:
            server = UrlWriter(served.name, str(served.url), served.api_key, requests.timeout, requests.retries)
            await server.find_model(str(served.model_path), served.served_model_name)
            worker.llm_client = ServedClient(server, worker.tokenizer, stop_ids, rollout)
            in_flight, services, watchers = requests.max_concurrency, [server.service], [server.keep_in_touch(deadline)]
        if uses_openenv(config):
            from verl_opd.integration.rollout.openenv_loop import shared_environment  # also registers the loop

            services.append(shared_environment(environment_of(config)).service)
        waiting = ((row, session) for row in rows for session in range(rollout.val_kwargs.n))
        answers = len(rows) * rollout.val_kwargs.n
        try:
            await until_one_fails(
                [self._one_at_a_time(worker, waiting, answers, requests.max_failed_share) for _ in range(in_flight)],
                [*watchers, watch_for_outages(services, deadline, self._notices.append)],
            )
        finally:
            if server:
                await server.close()
        await asyncio.gather(*map(_ended, rewards))
        episodes = sorted(self._episodes, key=lambda episode: int(episode.uid))
        metrics = _verls_metrics(episodes) | {VALIDATION_FAILURES: len(self._failures)}
        sources, last_failure = _by_source(episodes, rollout.val_kwargs.n), next(reversed(self._failures), None)
        return sources, metrics, last_failure, [episode.answer for episode in episodes if episode.answer]

    async def _one_at_a_time(
        self, worker: _Worker, waiting: Iterator[tuple[dict[str, Any], int]], answers: int, max_failed_share: float
    ) -> None:
        for row, session in waiting:
            try:
                episode = await worker.play(row, session)
            except Exception as error:  # a score over the other rows would pass for the whole
                cause = f"{type(error).__name__}: {first_line(original_error(error))}"
                raise UserError(f"Validation prompt {int(row['uid']) + 1:,} failed ({cause}).") from error
            self._episodes.append(episode)
            self._failures += [episode.failure] if episode.failure else []
            if len(self._failures) > max_failed_share * answers:
                raise UserError(
                    f"The reward of {len(self._failures):,} of its {answers:,} answers failed, which is more than "
                    f"distillation.teacher_requests.max_failed_share={max_failed_share}. Correct the reward, or raise "
                    f"that share. The last failure: {self._failures[-1]}"
                )

    async def stop(self) -> None:
        """Gives the devices back. verl has no call for it, and Ray would keep them until the command ends."""
        groups: list[Any] = []
        for replica in self.manager.get_replicas():
            for actor in (*replica.servers, *replica.workers):
                await _ended(actor)
            groups += replica.resource_pool.pgs if replica.resource_pool else []
        await _ended(self.manager.global_load_balancer)
        for group in groups:
            await asyncio.to_thread(ray.util.remove_placement_group, group)


async def _ended(actor: Any) -> None:
    """Its name is free for the next model's actor only once Ray has seen it die."""
    ray.kill(actor)
    try:
        while True:
            await actor.__ray_ready__.remote()
            await asyncio.sleep(0.1)
    except ray.exceptions.RayActorError:
        pass


def _by_source(episodes: list[_Episode], answers_per_row: int) -> dict[str, SourceScores]:
    found = {}
    for source in dict.fromkeys(episode.source for episode in episodes):
        of_source = [episode for episode in episodes if episode.source == source]
        scores: dict[str, list[float]] = defaultdict(list)
        for episode in of_source:
            if episode.score is not None:
                scores[episode.uid].append(episode.score)
        every_score = [score for values in scores.values() for score in values]
        found[source] = SourceScores(
            by_prompt={uid: fmean(values) for uid, values in scores.items()},
            answers=len(every_score),
            mean_length=fmean(episode.length for episode in of_source),
            truncated_share=fmean(episode.is_truncated for episode in of_source),
            extremes=[min(every_score), max(every_score)] if every_score else [],
            failed=dict(Counter(episode.uid for episode in of_source if episode.failure)),
            answers_per_row=answers_per_row,
            by_answer=dict(scores),
        )
    return found


def _verls_metrics(episodes: list[_Episode]) -> dict[str, float]:
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    options = {}
    # verl 0.9.0 and the main of August 2026 take no counts.
    if "expected_acc_counts" in inspect.signature(PPOTrainer._val_metrics_update).parameters:
        options["expected_acc_counts"] = Counter((episode.source, episode.uid) for episode in episodes)
    names = dict.fromkeys(name for episode in episodes for name in episode.values)
    metrics = metrics_of_the_scored(
        partial(PPOTrainer._val_metrics_update, None),  # it reads nothing of the trainer
        [episode.source for episode in episodes],
        [episode.uid for episode in episodes],
        {name: [episode.values.get(name) for episode in episodes] for name in names},
        [episode.turns for episode in episodes],
        **options,
    )
    return {name: float(value) for name, value in metrics.items()}
