"""The whole of `verl-opd eval`: check, start Ray once, validate each model in turn, and measure each teacher's fit."""

import copy
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from verl_opd.config.guards import guard_evaluation
from verl_opd.config.guards.facts import Facts
from verl_opd.config.paths import anchor_paths
from verl_opd.config.spec import spec_of
from verl_opd.errors import UserError, first_line, original_error, printable
from verl_opd.integration.evaluate import subjects
from verl_opd.integration.evaluate.answers import Answer, AnswerId, chosen_answers
from verl_opd.integration.evaluate.fit import FitMeter, unmeasured
from verl_opd.integration.evaluate.repeats import first_copies
from verl_opd.integration.evaluate.subjects import Subject
from verl_opd.integration.evaluate.validator import Validator
from verl_opd.integration.launch.composing import compose_with_preset
from verl_opd.integration.launch.console import quiet_ray
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.plugin import hooks_required
from verl_opd.integration.standalone.engines import devices_of, start_engines, started_ray
from verl_opd.models.merging import save_merged
from verl_opd.runs.scores import BASE, Evaluation, ModelScores, TeacherFit, settings_of


def evaluate(overrides: Sequence[str], fit_answers: int) -> Iterator[Evaluation]:
    """Yields the evaluation so far after each model and fit, once stored. Raises at the end if a model has failed."""
    with hooks_required():
        config, facts, cautions = guard_evaluation(compose_with_preset(overrides), VerlInspector())
    anchor_paths(config, facts.teachers)
    settings = settings_of(OmegaConf.to_container(config, resolve=True))  # type: ignore[arg-type]
    folder = Path(config.trainer.default_local_dir)
    with ExitStack() as stack:
        if config.trainer.quiet:
            quiet_ray(config)
        if config.openenv.app:
            from verl_opd.environments.server import serve

            config.openenv.url = stack.enter_context(serve(config.openenv.app))
        models, left_out = _subjects(config, facts, overrides)
        loop = config.actor_rollout_ref.rollout.agent.default_agent_loop
        copies = first_copies(models[0].rows, loop, config.data.prompt_key)
        evaluation = Evaluation(settings, first_copies=copies)
        per_row = config.actor_rollout_ref.rollout.val_kwargs.n
        kept = chosen_answers(models[0].rows, per_row, copies, fit_answers if facts.teachers else 0)
        answers: list[Answer] = []
        names = ", ".join(model.name for model in models)
        plan = f"Validating {names} on {len(models[0].rows):,} prompt(s): {evaluation.sampling}."
        print(*map(printable, (plan, *cautions, *left_out)), sep="\n", flush=True)
        widest = max((model for model in models if not model.url), key=lambda model: devices_of(model.config))
        session = stack.enter_context(ExitStack())
        validator = session.enter_context(_validator_for(widest))
        failures: dict[str, str] = {}
        is_spent = False  # engines that failed may have no handle, and hold their devices until Ray's job ends
        for model in models:
            if model.has_vanished():
                print(subjects.vanished(model.name), flush=True)
                continue
            if _is_the_base(model, models[0]):
                if BASE in failures:
                    continue
                scores = replace(evaluation.models[0], name=model.name, is_teacher=True)
            else:
                if is_spent:
                    session.close()
                    validator, is_spent = session.enter_context(_validator_for(widest)), False
                try:
                    scores, its_answers = _validate(validator, model, folder, kept if model is models[0] else ())
                    answers += its_answers
                except Exception as error:  # each loader has its own error for a missing file
                    is_spent = True
                    if model.has_vanished():
                        print(subjects.vanished(model.name), flush=True)
                    else:
                        failures[model.name] = _reported(model, error)
                    continue
            evaluation.models.append(scores)
            evaluation.save(folder)
            yield evaluation
        if answers and is_spent:
            session.close()
            session.enter_context(_validator_for(widest))
        for fit in _fits(config, answers, widest.config.actor_rollout_ref.rollout.n_gpus_per_node):
            evaluation.fits.append(fit)
            evaluation.save(folder)
            yield evaluation
        if failures:
            missing = len(models) - len(evaluation.models)
            raise UserError("\n".join([f"{missing} of {len(models)} models have no score.", *failures.values()]))


def _reported(model: Subject, error: Exception) -> str:
    """At once, since the other models may take hours."""
    text = str(error)
    if not isinstance(error, UserError):
        traceback.print_exception(error)
        text = printable(f"{model.name} cannot be validated ({type(error).__name__}: {first_line(error)}).")
    print(text, file=sys.stderr, flush=True)
    return text


@contextmanager
def _validator_for(widest: Subject) -> Iterator[Any]:
    with started_ray(copy.deepcopy(widest.config), f"the model {printable(widest.name)}"):
        yield ray.remote(Validator).remote()


def _subjects(config: DictConfig, facts: Facts, overrides: Sequence[str]) -> tuple[list[Subject], list[str]]:
    obstacles = {each.name: subjects.obstacle_for(config, facts, each) for each in facts.teachers}
    teachers = [each for each in facts.teachers if not obstacles[each.name]]
    rows = facts.inspector.rows_that_fit(config, facts.datasets["data.val_files"])
    rows = [row | {"uid": str(number)} for number, row in enumerate(rows)]
    base = subjects.untrained_student(config, facts, rows, overrides)
    found = [base, *(subjects.teacher(config, facts, each, base, overrides) for each in teachers)]
    saved = list(subjects.checkpoints(config, facts, base))
    left_out = [
        f"The teacher {each.name} is left out, since no prompt is routed to it." for each in found if not each.rows
    ]
    left_out += [f"The teacher {name} is left out, since {why}." for name, why in obstacles.items() if why]
    models = [each for each in (*found, *saved) if isinstance(each, Subject) and each.rows]
    for model_config in (model.config for model in models):
        model_config.distillation.enabled = False  # verl's agent worker would look for a pool
        model_config.actor_rollout_ref.rollout.agent.num_workers = 1
    return models, left_out + [each for each in saved if isinstance(each, str)]


def _is_the_base(model: Subject, base: Subject) -> bool:
    """A self-teacher that reads what the student reads is the untrained student."""
    is_alike = model.config is base.config and model.adapter == base.adapter and len(model.rows) == len(base.rows)
    return model.teacher is not None and is_alike


def _validate(
    validator: Any, model: Subject, folder: Path, kept: Collection[AnswerId]
) -> tuple[ModelScores, list[Answer]]:
    total, name = len(model.rows) * model.config.actor_rollout_ref.rollout.val_kwargs.n, printable(model.name)
    with (
        _bar(f"{name}: loading", total) as bar,
        _loadable(model, folder) as config,
    ):
        if not model.url:
            start_engines(validator, config, name)
        if model.has_vanished():  # an engine may start on the shards that were left
            raise FileNotFoundError(name)
        bar.set_description(name, refresh=False)
        bar.reset()
        served = model.teacher if model.url else None
        result = validator.validate.remote(config, model.rows, model.stop_ids, served, kept)
        try:
            sources, metrics, last_failure, answers = _awaited(validator, result, bar)
            if not model.url:
                ray.get(validator.stop.remote())
        except ray.exceptions.RayError as error:
            raise UserError(f"{name} cannot be validated: {printable(first_line(original_error(error)))}.") from error
    return ModelScores(model.name, model.teacher is not None, sources, metrics, last_failure), answers


def _fits(config: DictConfig, answers: list[Answer], devices: int) -> Iterator[TeacherFit]:
    """A failure is stored with its cause, and costs no score and no other teacher's fit."""
    spec, meter = spec_of(config), None
    for index, teacher in enumerate(spec.teachers if answers else ()):
        if not (total := sum(teacher.fits(answer.row.get(spec.teacher_key)) for answer in answers)):
            yield unmeasured(spec, index, "None of the answers within --fit-answers is routed to it.")
            continue
        meter = meter or ray.remote(FitMeter).options(num_gpus=devices).remote(config, answers)
        try:
            with _bar(f"{printable(teacher.name)}: fit", total) as bar:
                fit = _awaited(meter, meter.measure.remote(index), bar)
        except ray.exceptions.RayError as error:
            ray.kill(meter)  # which frees whatever it holds
            fit, meter = unmeasured(spec, index, _cause_of(error)), None
        yield fit


def _cause_of(error: Exception) -> str:
    if isinstance(cause := original_error(error), UserError):
        return f"{first_line(cause)}."
    traceback.print_exception(error)
    return (
        f"{type(cause).__name__}: {first_line(cause)}. If transformers cannot run the teacher on these devices, serve "
        "it, and set its url."
    )


def _bar(title: str, answers: int) -> tqdm:
    return tqdm(desc=title, total=answers, unit=" answers", mininterval=0.1 if sys.stderr.isatty() else 10)


def _awaited(actor: Any, result: Any, bar: tqdm) -> Any:
    while not ray.wait([result], timeout=1)[0]:
        done, notices = ray.get(actor.progress.remote())
        bar.update(done - bar.n)
        for notice in notices:
            bar.write(printable(notice), file=sys.stderr)
    value = ray.get(result)
    bar.update(bar.total - bar.n)
    return value


@contextmanager
def _loadable(model: Subject, folder: Path) -> Iterator[DictConfig]:
    """An adapter is merged into a copy inside the run folder, which every node sees."""
    if not model.adapter:
        yield model.config
        return
    folder.mkdir(parents=True, exist_ok=True)
    files, dtype = model.files, model.config.actor_rollout_ref.rollout.dtype
    with tempfile.TemporaryDirectory(prefix="merged_", dir=folder) as merged:
        hf_config = copy.deepcopy(files.hf_config)
        save_merged(files.location, hf_config, model.adapter, Path(merged), dtype, files.trust_remote_code)
        (files.processor or files.tokenizer).save_pretrained(merged)
        yield subjects.with_weights(model.config, Path(merged))
