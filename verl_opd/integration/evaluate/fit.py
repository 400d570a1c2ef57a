"""The Ray actor in which each teacher reads the untrained student's answers, as it would in training."""

import asyncio
import copy
import gc
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
from omegaconf import DictConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import get_dataset_class
from verl.utils.device import get_torch_device
from verl.utils.torch_dtypes import PrecisionType

from verl_opd.chat.template import ChatTemplate
from verl_opd.config.lookups import template_options
from verl_opd.config.spec import ModelSummary, RunSpec, spec_of
from verl_opd.core.symbols import SymbolScores, at_tokens
from verl_opd.integration.batch.score_fields import from_fields
from verl_opd.integration.evaluate.answers import Answer
from verl_opd.integration.evaluate.comparing import Comparer, Text
from verl_opd.integration.evaluate.repeats import source_of
from verl_opd.integration.registries.user_libraries import import_user_libraries
from verl_opd.integration.rollout.server_teachers import ServerTeachers
from verl_opd.integration.rollout.teacher_answers import TeacherAnswers
from verl_opd.integration.rollout.teacher_prompts import Siblings, TeacherPrompts, students_media
from verl_opd.integration.rollout.vocabularies import vocabulary_pairs
from verl_opd.integration.transformers_rollout import accelerator, weights
from verl_opd.integration.worker.local_teachers import model_config_of
from verl_opd.models.reading import Reader, spread
from verl_opd.runs.scores import AnswerFit, TeacherFit
from verl_opd.services.outages import until_one_fails, watch_for_outages
from verl_opd.teachers.reply import TeacherError

_SHARE_FOR_WEIGHTS = 0.7  # of a card's free memory. The rest is for the activations of one long answer.
_REQUESTS_IN_FLIGHT = 8
Scorer = Callable[[Text], Awaitable[SymbolScores]]


def unmeasured(spec: RunSpec, index: int, failure: str | None = None) -> TeacherFit:
    teacher = spec.teachers[index]
    return TeacherFit(teacher.name, spec.objective.topk, spec.vocabulary.temperature, teacher.by_bytes, failure=failure)


class FitMeter:
    """It holds the student and one teacher at a time, in plain transformers."""

    def __init__(self, config: DictConfig, answers: list[Answer]) -> None:
        self._config, self._spec, self._answers = config, spec_of(config), answers
        self._device = torch.device(config.trainer.device)
        self._model_thread, self._student = ThreadPoolExecutor(1), None
        self._done, self._notices = 0, list[str]()

    async def progress(self) -> tuple[int, list[str]]:
        notices, self._notices[:] = list(self._notices), []
        return self._done, notices

    async def _on_the_models(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._model_thread.submit(work, *arguments))

    def _start(self) -> Any:
        config, spec = self._config, self._spec
        import_user_libraries(config.actor_rollout_ref.model.external_lib)
        model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
        template = ChatTemplate(model.tokenizer, template_options(config), model.processor)
        self._pairs = vocabulary_pairs(spec, model.tokenizer, model.trust_remote_code)
        self._prompts = TeacherPrompts(spec, config, template, model.processor, get_dataset_class(config.data))
        self._retokenizer = TeacherAnswers(spec, self._pairs, self._prompts)
        return self._load(model, spec.student)

    def _load(self, model_config: Any, summary: ModelSummary) -> Reader:
        gc.collect()  # the teacher before it
        accelerator.give_back_unused_memory(self._device)
        model = weights.load_model(model_config, PrecisionType.to_dtype(self._config.actor_rollout_ref.rollout.dtype))
        if adapter := model_config.lora_adapter_path:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()
        if self._device.type != "cpu":
            cards = get_torch_device()
            rooms: dict[int | str, int] = {
                card: int(_SHARE_FOR_WEIGHTS * cards.mem_get_info(card)[0]) for card in range(cards.device_count())
            }
            model = spread(model, rooms | {"cpu": psutil.virtual_memory().total}, main_device=0)
        is_plain = not summary.logit_free_blocker
        return Reader(model, model_config.processor, is_plain, self._device, self._spec.head_kernel)

    async def measure(self, index: int) -> TeacherFit:
        spec, teacher, self._done = self._spec, self._spec.teachers[index], 0
        student = self._student = self._student or await self._on_the_models(self._start)
        comparer = Comparer(spec, index, student, self._pairs.get(index), self._device)
        servers = ServerTeachers(spec, {}, only=[index] if teacher.url else [])
        if teacher.url:
            scorer: Scorer = partial(_served, servers, index)
        elif teacher.placement.is_student:
            scorer = partial(self._on_the_models, _self_taught, comparer, student, teacher.is_adapter_off)
        else:
            summary = spec.teacher_models[index]
            model = omega_conf_to_dataclass(model_config_of(teacher, self._config.actor_rollout_ref, summary))
            reader = await self._on_the_models(self._load, model, summary)
            scorer = partial(self._on_the_models, comparer.teachers_scores, reader)
        found: dict[int, AnswerFit | str] = {}
        routed = (n for n, answer in enumerate(self._answers) if teacher.fits(answer.row.get(spec.teacher_key)))
        in_flight = min(_REQUESTS_IN_FLIGHT, spec.teacher_limits.requests) if teacher.url else 1
        work = [self._one_at_a_time(index, comparer, scorer, routed, found) for _ in range(int(in_flight))]
        try:
            await until_one_fails(
                work, [watch_for_outages(servers.services, spec.max_outage_seconds, self._notices.append)]
            )
        finally:
            await servers.close()
        sources, left_out = defaultdict(list), Counter[str]()
        for number, each in sorted(found.items()):
            if isinstance(each, str):
                left_out[each] += 1
            else:
                sources[source_of(self._answers[number].row)].append(each)
        return replace(unmeasured(spec, index), sources=dict(sources), left_out=_few(left_out))

    async def _one_at_a_time(
        self, index: int, comparer: Comparer, scorer: Scorer, waiting: Iterator[int], found: dict[int, AnswerFit | str]
    ) -> None:
        for number in waiting:
            try:
                found[number] = await self._fit_on(self._answers[number], index, comparer, scorer)
            except TeacherError as error:  # training would mask this row
                found[number] = str(error)
            self._done += 1

    async def _fit_on(self, answer: Answer, index: int, comparer: Comparer, scorer: Scorer) -> AnswerFit:
        teacher, tokens, sums = self._spec.teachers[index], 0, []
        if len(answer.outputs) > 1 and teacher.keys_in_use:
            raise TeacherError(f"Their agent loop returns several outputs, and {teacher.keys_in_use} gives one prompt.")
        for kept, context in answer.outputs:
            output, media = copy.copy(kept), students_media(kept)  # a teacher by bytes gives it a mask of its own
            if media.get("video_data") or media.get("audio_data"):
                raise TeacherError("They hold a video or a sound, and only text and images are read.")
            prompt = await self._prompts.of(index, output, answer.row, self._siblings(answer, index), context)
            if prompt is None:
                raise TeacherError(f"{teacher.setting('prompt_fn')} gives them no prompt.")
            read = (await self._retokenizer.of({index: prompt}, output, context))[index]
            if not (live := [place for place, is_live in enumerate(output.response_mask) if is_live]):
                continue
            spanned = [place for span in read.spans for place in range(span.start, span.end)]
            scores = await scorer(Text(prompt.ids, read.ids, spanned if teacher.by_bytes else live, prompt.media))
            text = Text(list(output.prompt_ids), list(output.response_ids), live, media)
            sums.append(await self._on_the_models(comparer.sums, text, read, scores))
            tokens += len(live)
        if not tokens:
            raise TeacherError("They have no token to compare.")
        return AnswerFit(answer.row["uid"], answer.score, tokens, *(torch.stack(sums).sum(dim=0) / tokens).tolist())

    def _siblings(self, answer: Answer, index: int) -> Siblings:
        if not self._spec.teachers[index].prompt_spec.prompt_fn:
            return Siblings()
        group = (each for each in self._answers if each is not answer and each.row["uid"] == answer.row["uid"])
        others = [{name: each.shown[name] for name in ("text", "reward")} for each in group if each.shown]
        return Siblings(None if answer.score is None else answer.shown, others)


async def _served(servers: ServerTeachers, index: int, text: Text) -> SymbolScores:
    scores = from_fields(await servers.fields(index, text.prompt, text.response, dict(text.media)))
    return at_tokens(scores, torch.tensor(text.live))


def _self_taught(comparer: Comparer, student: Reader, is_adapter_off: bool, text: Text) -> SymbolScores:
    """A moving average starts as the student. A new adapter changes nothing yet, and is not loaded."""
    with student.model.disable_adapter() if is_adapter_off and hasattr(student.model, "peft_config") else nullcontext():
        return comparer.teachers_scores(student, text)


def _few(reasons: Counter[str]) -> dict[str, int]:
    """A reason may name its answer's length, and so stand for only that one."""
    commonest = dict(reasons.most_common(3))
    others = reasons.total() - sum(commonest.values())
    return commonest | ({"They have other reasons.": others} if others else {})
