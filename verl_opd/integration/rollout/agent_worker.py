"""verl's agent workers, with every stop token, given answers, server teachers, and a report of their failures."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import ray
from omegaconf import DictConfig
from pydantic import PrivateAttr
from transfer_queue import KVBatchMeta
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, DictConfigWrap
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ

from verl_opd.config.guards.findings import LOSS
from verl_opd.config.lookups import TOOL_LOOP, agent_loop_of, filters_groups
from verl_opd.config.spec import spec_of
from verl_opd.environments.failures import EpisodeFailed
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.cluster.worker_warnings import forward_warnings
from verl_opd.integration.rollout.chosen_ids import ChosenIds
from verl_opd.integration.rollout.episode_teachers import EpisodeTeachers
from verl_opd.integration.rollout.given_loop import GivenAnswerLoop
from verl_opd.integration.rollout.prompting import row_for_its_loop, student_template, tool_schemas, tools_shown
from verl_opd.integration.rollout.scoring import EpisodeScorer, complete, is_unscored, mark_unscored
from verl_opd.integration.rollout.server_teachers import ServerTeachers
from verl_opd.integration.rollout.teacher_answers import TeacherAnswers
from verl_opd.integration.rollout.teacher_prompts import Context, Groups, Siblings, TeacherPrompts
from verl_opd.integration.rollout.tool_loop import RECORDED_TOOL_LOOP
from verl_opd.integration.rollout.vocabularies import vocabulary_pairs
from verl_opd.rewards.failures import RewardFailed
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.transcripts import Exchange
from verl_opd.training.reports import (
    ENVIRONMENT_FAILURES,
    ENVIRONMENT_RETRIES,
    EVENTS,
    EXCHANGES,
    OWN_TOKENS,
    REWARD_FAILURES,
    ROLLOUT_FAILURES,
    TEACHER_FAILURES,
    TEACHER_RETRIES,
    WITHOUT_TEACHER,
    AgentReport,
)

# verl's logger, since ours forwards to the trainer, which reports these failures itself.
_LOGGER = logging.getLogger(AgentLoopManagerTQ.__module__)
_SECONDS_BETWEEN_LOOKS = 0.25


class _OutputWithFields(AgentLoopOutput):
    _fields: dict[str, Any] = PrivateAttr(default_factory=dict)
    _exchanges: list[Exchange] = PrivateAttr(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | self._fields


@dataclass
class _OpenPrompt:
    """A prompt whose episodes are under way."""

    playing: int = 0
    not_failed: int = 0
    tools: list[Any] = field(default_factory=list)  # those that the student sees, and so its teachers
    is_limited: bool = False  # by a horizon short of the response length


# verl offers only the finished Ray actor, which cannot be subclassed.
class AgentWorker(AgentLoopWorkerTQ.__ray_actor_class__):
    def __init__(self, config: DictConfig, llm_client: Any, teacher_client: Any, *others: Any, **options: Any) -> None:
        super().__init__(config, llm_client, teacher_client or {}, *others, **options)
        self.distillation_enabled = False  # verl would score only an episode's last output
        self._spec = spec_of(config)
        self._template = student_template(self)
        self._scorer = EpisodeScorer(self, self._spec.objective.uses_rewards)
        self._servers, self._groups = ServerTeachers(self._spec, teacher_client or {}), Groups()
        self._tool_schemas = tool_schemas(self)
        pairs = vocabulary_pairs(self._spec, self.tokenizer, config.actor_rollout_ref.model.trust_remote_code)
        self._prompts = TeacherPrompts(self._spec, config, self._template, self.processor, self.dataset_cls)
        answers = TeacherAnswers(self._spec, pairs, self._prompts)
        self._teachers = EpisodeTeachers(self._spec, self._prompts, answers, self._servers)
        forward_warnings(self._spec.launch_marker)
        self._rewards_decide = self._spec.objective.uses_rewards or filters_groups(config)  # else they are only logged
        self._reports = {False: AgentReport(), True: AgentReport()}  # by whether they are of validation
        self._open_prompts: dict[str, _OpenPrompt] = {}  # by uid
        self._services = [(service, TEACHER_RETRIES) for service in self._servers.services]
        if self._spec.environment:
            from verl_opd.integration.rollout.openenv_loop import shared_environment  # also registers the loop

            self._services.append((shared_environment(self._spec.environment).service, ENVIRONMENT_RETRIES))

    async def take_report(self, validate: bool) -> AgentReport:
        report, self._reports[validate] = self._reports[validate], AgentReport()
        for service, metric in self._services:
            report.services.append(service.status())
            report.counts[metric] += service.retried
            service.retried = 0
        return report

    async def try_the_pool(self) -> None:
        await self._servers.try_the_pool(self._prompts.image_trial)

    async def score_chosen_ids(self, keys: list[str], partition: str) -> None:
        note_failure = partial(self._note_failure, TEACHER_FAILURES, validate=False)
        await ChosenIds(self._spec, self._servers, note_failure).score_stored(keys, partition)

    async def _run_agent_loop(self, sampling_params: dict[str, Any], trajectory: Any, **row: Any) -> None:
        if row.get(batch_layout.GIVEN) and row["session_id"]:  # a row gives one answer, whatever `rollout.n` is
            return
        row["agent_name"] = agent_loop_of(row, self.config)  # verl fills in a missing column, but no empty cell
        validate, prompt = bool(trajectory["validate"]), self._open_prompts.setdefault(row["uid"], _OpenPrompt())
        prompt.playing += 1
        prompt.not_failed += 1
        if not self.rollout_config.ignore_eos:
            sampling_params = sampling_params | {"stop_token_ids": list(self._spec.vocabulary.known_stop_ids)}
        if (horizon := int(row.pop(batch_layout.HORIZON, 0))) and horizon < self._spec.max_response_length:
            sampling_params, prompt.is_limited = sampling_params | {"max_tokens": horizon}, True
        if (place := row.pop(batch_layout.PLACE, None)) is not None:
            sampling_params = sampling_params | {"episode": (*place.tolist(), row["session_id"])}
        try:
            with self._groups.playing(row):
                await asyncio.sleep(0)  # so that the prompt's other episodes are counted before this one can fail
                if row.get(batch_layout.GIVEN):
                    await self._take_given_answer(**row)
                else:
                    prompt.tools, row = self._tools_of(row), row_for_its_loop(row, self._template)
                    if self._spec.byte_teachers and row["agent_name"] == TOOL_LOOP:
                        row["agent_name"] = RECORDED_TOOL_LOOP
                    await super()._run_agent_loop(sampling_params, trajectory, **row)
        except Exception as error:
            # verl logs the error and trains on what is left, or asks for more rollouts for ever.
            kind = REWARD_FAILURES if isinstance(error, RewardFailed) else ROLLOUT_FAILURES
            report = self._note_failure(kind, error, validate)
            if isinstance(error, EpisodeFailed):
                report.counts[ENVIRONMENT_FAILURES] += 1
            elif isinstance(error, UserError | ray.exceptions.RayActorError) and kind != REWARD_FAILURES:
                report.fatal = report.last_failure
            # The async modes throw away a whole group for one error, so verl hears only of a group with nothing left.
            prompt.not_failed -= 1
            if not prompt.not_failed:
                raise
            _LOGGER.exception("An episode failed, and the others of its group go on without it.")
        finally:
            self._reports[validate].episodes += 1
            prompt.playing -= 1
            if not prompt.playing:
                del self._open_prompts[row["uid"]]

    def _tools_of(self, row: dict[str, Any]) -> list[Any]:
        return tools_shown(row, self._tool_schemas)

    async def _take_given_answer(self, agent_name: str, trace: bool = False, **row: Any) -> None:
        configured = self._tool_schemas if agent_name == TOOL_LOOP else []
        conversation = self._given_loop.conversation(row, configured)
        output = await self._given_loop.run({}, conversation=conversation, step=row["global_steps"])
        # A teacher with a prompt of its own must see the same turns before the answer.
        row["raw_prompt"] = conversation.prompt
        self._open_prompts[row["uid"]].tools = conversation.tools
        await self._agent_loop_postprocess(output, validate=False, **row)

    @cached_property
    def _given_loop(self) -> GivenAnswerLoop:
        return GivenAnswerLoop(
            self._spec,
            self._template,
            trainer_config=DictConfigWrap(self.config),
            server_manager=None,
            tokenizer=self.tokenizer,
            processor=self.processor,
            dataset_cls=self.dataset_cls,
            data_config=DictConfigWrap(self.config.data),
            hf_model_type=getattr(self, "hf_model_type", None),  # verl 0.9.0 has none
        )

    def _note_failure(self, metric: str, error: Exception, validate: bool) -> AgentReport:
        report = self._reports[validate]
        report.counts[metric] += 1
        report.last_failure = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return report

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **row: Any) -> None:
        validate = bool(validate)
        outputs = [self._completed(each, validate) for each in (output if isinstance(output, list) else [output])]
        if self._spec.tail_reads_sampler and not validate and any(each.response_logprobs is None for each in outputs):
            raise UserError(
                f"The agent loop returns no response_logprobs, which {LOSS}.tail=sampled needs to correct stale "
                f"answers. Have it return them, or set {LOSS}.tail=bucket."
            )
        # Before verl would score it: a `prompt_fn` needs the reward, and a failed row no teacher.
        has_failed = bool(outputs) and (
            self._is_cut(outputs[-1], row) or await self._reward_fails(outputs, row, validate)
        )
        given = self._spec.given if row.get(batch_layout.GIVEN) else None
        if self._spec.teachers and given and not given.are_taught:
            self._leave_unscored(outputs[0], [], is_masked=False)
        elif self._spec.teachers and outputs:
            learns_untaught = given.learn_untaught if given else self._spec.objective.task_rewards
            keeps_untaught = learns_untaught and not validate
            await self._route_and_score(outputs, row, validate, keeps_untaught, has_failed)
        await super()._agent_loop_postprocess(outputs, validate, **row)

    def _is_cut(self, output: _OutputWithFields, row: dict[str, Any]) -> bool:
        """An answer that the horizon has cut gets no reward, and no `prompt_fn` shows it to a teacher."""
        is_sampled = not row.get(batch_layout.GIVEN)
        if is_cut := is_sampled and self._open_prompts[row["uid"]].is_limited and output.extra_fields["truncated"]:
            mark_unscored(output)
        return bool(is_cut)

    async def _reward_fails(self, outputs: list[_OutputWithFields], row: dict[str, Any], validate: bool) -> bool:
        """Raises where the episode is of no use without a reward. Otherwise the teacher still sees it."""
        try:
            await self._scorer.score(outputs, row)
        except RewardFailed as error:
            if self._rewards_decide and not validate:
                raise
            self._note_failure(REWARD_FAILURES, error, validate)
            mark_unscored(outputs[-1])
            return True
        return False

    async def _route_and_score(
        self,
        outputs: list[_OutputWithFields],
        row: dict[str, Any],
        validate: bool,
        keeps_untaught: bool,
        has_failed: bool,
    ) -> None:
        fitting, tools = self._teachers.of_row(row, validate), self._open_prompts[row["uid"]].tools
        teachers, siblings = [self._spec.teachers[index] for index in fitting], Siblings()
        if len(outputs) > 1 and (teacher := next((each for each in teachers if each.prompt_spec.keys_in_use), None)):
            raise UserError(
                f"{teacher.setting(teacher.prompt_spec.keys_in_use[0])} gives one prompt for each row, but this agent "
                f"loop returns {len(outputs)} outputs with prompts of their own. Do not set it."
            )
        if any(teacher.prompt_spec.prompt_fn for teacher in teachers):
            siblings = await self._siblings(outputs[0], row, has_failed)
        try:
            for each in outputs:
                if self._spec.byte_teachers:
                    each.extra_fields[OWN_TOKENS] = sum(each.response_mask)
                if fields := await self._teachers.fields(fitting, each, row, siblings, Context(tools, each._exchanges)):
                    each._fields = fields
                else:
                    self._reports[validate].counts[WITHOUT_TEACHER] += 1
                    self._leave_unscored(each, [], is_masked=not keeps_untaught)
        except TeacherError as error:
            self._note_failure(TEACHER_FAILURES, error, validate)
            for each in outputs:
                self._leave_unscored(each, fitting, is_masked=True)

    async def _siblings(self, output: AgentLoopOutput, row: dict[str, Any], has_failed: bool) -> Siblings:
        text = self.tokenizer.decode(output.response_ids, skip_special_tokens=True)
        answer = {"text": text, "reward": output.reward_score}
        others = await self._groups.others(row, None if has_failed else answer)
        has_reward = not (is_unscored(output.extra_fields) or row.get(batch_layout.GIVEN))
        return Siblings(output.extra_fields["reward_extra_info"] | answer if has_reward else None, others)

    def _leave_unscored(self, output: _OutputWithFields, teachers: list[int], is_masked: bool) -> None:
        output._fields = self._teachers.unscored_fields(teachers)
        if is_masked:
            output.response_mask = [0] * len(output.response_mask)

    def _completed(self, output: AgentLoopOutput, validate: bool) -> _OutputWithFields:
        # verl 0.9.0 stores `extra_fields` only if the loop has set them.
        output = _OutputWithFields.model_construct(output.model_fields_set | {"extra_fields"}, **dict(output))
        complete(output, self._spec.vocabulary.known_stop_ids, self.rollout_config.calculate_log_probs)
        output._exchanges = output.extra_fields.pop(EXCHANGES, [Exchange()])
        self._reports[validate].counts.update(output.extra_fields.pop(EVENTS, {}))
        return output


class AgentManager(AgentLoopManagerTQ):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.agent_loop_workers_class = ray.remote(AgentWorker)

    def take_reports(self, validate: bool) -> list[AgentReport]:
        """Raises if a worker has died: its prompts would stay pending for ever."""
        return ray.get([worker.take_report.remote(validate) for worker in self.agent_loop_workers])

    def try_the_pool(self) -> None:
        ray.get(self.agent_loop_workers[0].try_the_pool.remote())

    def score_chosen_ids(self, batch: KVBatchMeta, waiting: Callable[[], None]) -> None:
        workers = self.agent_loop_workers[: len(batch)]
        pending = [
            worker.score_chosen_ids.remote(batch.keys[number :: len(workers)], batch.partition_id)
            for number, worker in enumerate(workers)
        ]
        while pending:
            done, pending = ray.wait(pending, timeout=_SECONDS_BETWEEN_LOOKS)
            ray.get(done)
            waiting()
