"""The whole of `verl-opd generate`: check, answer what is unanswered, score, write."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from verl_opd.config.guards import guard_generation
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT
from verl_opd.config.teachers import Teacher, teachers_of
from verl_opd.data.output import require_parquet_name
from verl_opd.errors import UserError, printable
from verl_opd.generation.answering import Answering
from verl_opd.generation.output import Selection, check_output, write_output
from verl_opd.generation.prompt_files import PromptFiles
from verl_opd.generation.questions import Author, Questions, Survey
from verl_opd.generation.same_teacher import require_same_files, require_same_server
from verl_opd.generation.store import AnswerStore, open_store, store_path
from verl_opd.integration.generate import engines
from verl_opd.integration.generate.reward import Reward
from verl_opd.integration.launch.composing import compose_with_preset
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.plugin import hooks_required
from verl_opd.integration.standalone.authors import author_of
from verl_opd.integration.standalone.engines import engine_config, requests_in_flight, room_of
from verl_opd.teachers.writing import UrlWriter, Written

_TEACHER_KEYS = ("model_path", "served_model_name", "prompt_key", "system_prompt", "prompt_fn", "chat_template_kwargs")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k")
_Job = Callable[[Answering], None]


def generate(output: Path, overrides: Sequence[str], selection: Selection) -> Counter[str]:
    require_parquet_name(output)
    config = compose_with_preset(overrides)
    with hooks_required():
        config, facts, untested = guard_generation(config, VerlInspector())
    questions, reward = _questions(config, facts), Reward(config)
    check_output(output, questions.files)
    _try_reward(reward, questions, selection)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with open_store(store_path(output), _settings(config, questions)) as store:
            for teacher in teachers_of(config):
                require_same_files(store, teacher.setting("model_path"), facts.teacher_files[teacher.name].location)
            survey = questions.survey(store)
            if not (survey.answered or survey.unanswered):
                raise UserError(
                    f"data.train_files has no prompt that fits data.max_prompt_length={questions.longest_prompt}."
                )
            jobs = {
                author.name: _job(config, facts, teacher, author, survey, store, overrides)
                for teacher in teachers_of(config)
                if survey.unanswered[(author := questions.authors[teacher.name]).name]
            }
            print(_plan(config, survey), *map(printable, untested), sep="\n", flush=True)
            try:
                _answer(jobs, questions, store, survey)
                score = reward.with_failures_counted(survey.answered + survey.unanswered.total())
                return write_output(
                    output, config.distillation.off_policy.response_key, questions, store, score, selection
                )
            except UserError as error:
                raise UserError(
                    f"{error}\nThe answers so far are in {store_path(output)}; the same command goes on."
                ) from None
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}. Choose a writable folder with enough room.") from error


def _questions(config: DictConfig, facts: Facts) -> Questions:
    data, student = config.data, facts.student
    assert student
    names = list(data.train_files) if OmegaConf.is_list(data.train_files) else [data.train_files]
    files = PromptFiles(list(map(str, names)), data.train_max_samples or 0, data.shuffle, data.seed)
    if media := {data.image_key, data.video_key, data.audio_key} & set(files.schema.names):
        raise UserError(f"data.train_files has the column {min(media)}, and `generate` takes only text. Remove it.")
    teachers = teachers_of(config)
    authors = {each.name: author_of(config, each, facts.teacher_files[each.name], student) for each in teachers}
    heaviest_first = sorted((each for each in teachers if each.weight), key=lambda each: -each.weight)

    def writer_of(value: str) -> str | None:
        return next((each.name for each in heaviest_first if each.fits(value)), None)

    template = student.template(config)
    longest = data.max_prompt_length if data.filter_overlong_prompts else None
    return Questions(files, authors, writer_of, config.distillation.teacher_key, data.prompt_key, template, longest)


def _try_reward(reward: Reward, questions: Questions, selection: Selection) -> None:
    row = next(questions.files.rows(), None)
    if row and reward.score(row, Written("1", has_stopped=True)) is None and selection.only_correct:
        raise UserError(
            "--only-correct needs a reward function, and none can score the first row. Add answers with `verl-opd "
            "prepare --answer`, and set reward.custom_reward_function.path, such as to pkg://verl_opd.rewards.math."
        )


def _settings(config: DictConfig, questions: Questions) -> dict[str, Any]:
    keys = [
        *(f"{ROLLOUT}.{key}" for key in _SAMPLING_KEYS),
        "data.max_response_length",
        "data.apply_chat_template_kwargs",
    ]
    keys += [teacher.setting(key) for teacher in teachers_of(config) for key in _TEACHER_KEYS]
    settings: Any = OmegaConf.to_container(OmegaConf.create({key: OmegaConf.select(config, key) for key in keys}))
    for teacher in teachers_of(config):
        has_template = questions.authors[teacher.name].prompt_spec.has_teacher_template
        settings[teacher.setting("model_path")] = teacher.model_path
        settings[teacher.setting("chat_template")] = "own" if has_template else "student"
    return dict(settings)


def _job(
    config: DictConfig,
    facts: Facts,
    teacher: Teacher,
    author: Author,
    survey: Survey,
    store: AnswerStore,
    overrides: Sequence[str],
) -> _Job:
    """Refuses at once what would fail when this teacher's turn comes."""
    rollout, requests = config.actor_rollout_ref.rollout, config.distillation.teacher_requests
    sampling = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k or -1}
    # A server would fill these in from the model's generation config.
    sampling |= {"min_p": 0.0, "repetition_penalty": 1.0}
    sampling |= {"max_tokens": rollout.response_length, "stop_token_ids": author.stop_ids}
    longest, row = survey.longest[teacher.name]
    context = room_of(config, teacher, facts.teacher_files[teacher.name])
    if teacher.url:
        server = UrlWriter(teacher.name, teacher.url, teacher.api_key, requests.timeout, requests.retries)
        context = asyncio.run(server.find_model(str(teacher.model_path), teacher.served_model_name)).max_model_len
        require_same_server(store, teacher.setting("url"), teacher.url, server.identity)
    if context and longest + rollout.response_length > context:
        raise UserError(
            f"Row {row:,} of data.train_files and its answer may have {longest + rollout.response_length:,} tokens, "
            f"and the teacher {teacher.name} has room for {context:,}. Lower data.max_response_length, or "
            "data.max_prompt_length."
        )
    if not teacher.url:
        key = teacher.setting("inference") if teacher.placement.in_pool else ROLLOUT
        return partial(_on_engines, engine_config(config, facts, teacher, longest, overrides), key, author, sampling)
    write, deadline = partial(server.write, sampling=sampling), config.trainer.max_outage_seconds
    return lambda answering: asyncio.run(answering.through_url(server, write, requests.max_concurrency, deadline))


def _on_engines(config: DictConfig, key: str, author: Author, sampling: dict[str, Any], answering: Answering) -> None:
    with engines.started_engines(config, author.name, key) as actor:

        async def write(prompt: list[int]) -> Written:
            ids = await actor.generate.remote(prompt, sampling)
            has_stopped = ids[-1] in author.stop_ids
            text = author.tokenizer.decode(ids[:-1] if has_stopped else ids, clean_up_tokenization_spaces=False)
            return Written(text, has_stopped)

        asyncio.run(answering.through(write, requests_in_flight(config)))


def _answer(jobs: dict[str, _Job], questions: Questions, store: AnswerStore, survey: Survey) -> None:
    total, pause = survey.answered + survey.unanswered.total(), 0.1 if sys.stderr.isatty() else 10
    with tqdm(
        desc="Answering", initial=survey.answered, total=total, unit=" prompts", mininterval=pause, smoothing=0.01
    ) as bar:
        for author in (author for author in questions.authors.values() if author.name in jobs):
            stop_names = author.tokenizer.convert_ids_to_tokens(author.stop_ids)
            jobs[author.name](Answering(questions.unanswered(author, store), store, stop_names, bar.update))


def _plan(config: DictConfig, survey: Survey) -> str:
    rollout = config.actor_rollout_ref.rollout
    lines = [f"{survey.answered:,} prompt(s) have their answer already."] if survey.answered else []
    if survey.outdated:
        lines.append(
            f"{survey.outdated:,} row(s) have a stored answer, but not to what the teacher would read now, as far as "
            "the store shows. They are answered again, and the old answers stay in the store."
        )
    for teacher in (teacher for teacher in teachers_of(config) if survey.unanswered[teacher.name]):
        where = f"at {teacher.url}" if teacher.url else "on the rollout engines"
        lines.append(
            f"{teacher.model_path} answers {survey.unanswered[teacher.name]:,} prompt(s) {where}, "
            f"at temperature {rollout.temperature:g}, with up to {rollout.response_length:,} tokens."
        )
    if survey.too_long:
        limit = config.data.max_prompt_length
        lines.append(f"{survey.too_long:,} prompt(s) exceed data.max_prompt_length={limit} and are left out.")
    return "\n".join(lines)
