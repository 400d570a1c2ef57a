"""Plans a resume: from which checkpoint, with which changes, and whether the checkpoint still means anything."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import Change, changes_since
from verl_opd.config.code_files import names_code
from verl_opd.config.comparable_scores import MATH_REWARD_VERSION, Conditions, conditions_of, why_not_comparable
from verl_opd.config.fingerprints import STUDENT, fingerprints_of, settings_naming_files
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.experiment_rules import has_default_name, makes_another_experiment, to_go_on, to_start_anew
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, Caution, Findings, Note, Refusal
from verl_opd.config.guards.resume_effects import NEW_DATA, SAME_FILES, SAME_ORDER, Effect, Effects
from verl_opd.config.lookups import is_megatron, loaded_contents, uses_critic
from verl_opd.config.objective import tail_trained_with
from verl_opd.config.other_verl import keys_of_only_one_verl
from verl_opd.config.seeds import DATA_SEED, derived_seed
from verl_opd.config.teachers import entries_in_use
from verl_opd.config.wording import brief
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.history import belongs_to_run
from verl_opd.runs.resume import Checkpoint, Origin, Parts, checkpoints_in, newest_whole
from verl_opd.runs.scores import select

_LONGEST_PATH = 200
_MOST_NAMED = 5


def checkpoint_is_found(config: DictConfig, facts: Facts) -> Findings:
    facts.fingerprints = fingerprints_of(settings_naming_files(config))
    try:
        checkpoint, findings = _chosen_checkpoint(config, facts)
        yield from findings
        facts.checkpoint, facts.origin = checkpoint, checkpoint.origin() if checkpoint else None
    except UserError as error:
        yield Refusal(str(error))


def resume_is_planned(config: DictConfig, facts: Facts) -> Findings:
    """The last decision, since it compares the settings as they will run."""
    try:
        if facts.checkpoint and facts.student:
            yield from _resuming(config, facts, facts.checkpoint)
    except UserError as error:
        yield Refusal(str(error))


def parts_loaded(config: DictConfig) -> Parts:
    trainer, critics = config.trainer, config.critic.checkpoint.load_contents
    return Parts(
        actor=loaded_contents(config),
        critic=(Parts.actor if critics is None else list(critics)) if uses_critic(config) else None,
        averaged_teachers=[name for name, entry in entries_in_use(config).items() if entry.ema is not None],
        queue=trainer.v1.trainer_mode.endswith("_async") and not trainer.val_only,
    )


def _resolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)


def _chosen_checkpoint(config: DictConfig, facts: Facts) -> tuple[Checkpoint | None, list[Refusal | Caution]]:
    trainer, parts = config.trainer, parts_loaded(config)
    ledger = CheckpointLedger(trainer.default_local_dir)
    loading = f"or leave what was never saved out of {ACTOR}.checkpoint.load_contents"
    if trainer.resume_mode == "disable":
        return None, []
    if trainer.resume_mode == "resume_path":
        named = Checkpoint(Path(str(trainer.resume_from_path)))
        key = f"trainer.resume_from_path={named.path}"
        if not (Checkpoint.is_named_like_one(named.path) and named.actor.is_dir()):
            text = f"{key} is no checkpoint. Set it to a folder named global_step_N, with an actor in it."
            return None, [Refusal(text)]
        if flaw := named.flaw(parts, needs_data_state=False):
            return None, [Refusal(f"{key} {flaw}. Name another checkpoint, {loading}.")]
        return named, []
    checkpoint, flaws = newest_whole(ledger.folder, parts)
    if checkpoint:
        return checkpoint, [Caution(f"{flaw}. An earlier checkpoint is taken.") for flaw in flaws]
    if flaws:
        text = f"No checkpoint can be resumed: {flaws[0]}. Restore it, {loading}; or start a new run with"
        return None, [Refusal(f"{text} {to_start_anew(facts)}")]
    if ledger.latest is not None and (others := [c for c in checkpoints_in(ledger.folder) if not c.flaw(parts)]):
        text = (
            f"This run's checkpoints are gone, and it did not write {others[0].path}. Set trainer.resume_mode="
            "resume_path and trainer.resume_from_path to go on from that one, or trainer.resume_mode=disable."
        )
        return None, [Refusal(text)]
    return None, []


def _changes(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> list[tuple[Change, Effect]]:
    if not (origin := facts.origin if checkpoint == facts.checkpoint else checkpoint.origin()):
        return []
    effects, found = (
        Effects(origin.config, config, facts, checkpoint),
        changes_since(origin.config, config, base_defaults()),
    )
    if facts.tail in (None, tail_trained_with(origin.config)):  # whichever way it is typed
        found = [change for change in found if change.key != f"{LOSS}.tail"]
    if checkpoint.strategy == config.actor_rollout_ref.actor.strategy:
        of_verl = keys_of_only_one_verl(origin.config, config, facts.inspector.verls_defaults(is_megatron(config)))
        found = [change for change in found if change.key not in of_verl]
    found = [change for change in found if not _follows_the_lengths(change, facts)]
    found = [change for change in found if not _follows_the_seed(change, origin, config)]
    return [(change, effects.of(change)) for change in found + effects.replaced_files(found)]


def _follows_the_lengths(change: Change, facts: Facts) -> bool:
    return change.key.endswith(".max_model_len") and OmegaConf.select(facts.asked, change.key) is None


def _follows_the_seed(change: Change, origin: Origin, config: DictConfig) -> bool:
    """The plan names `trainer.seed` itself, and what becomes of the data."""
    ends = (select(origin.config, "trainer.seed"), change.before), (config.trainer.seed, change.now)
    is_derived = any(seed is not None and value == derived_seed(seed, change.key) for seed, value in ends)
    return is_derived and change.key != DATA_SEED and ends[0][0] != ends[1][0]


def is_another_students(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> bool:
    return any(change.key == STUDENT and effect.is_refused for change, effect in _changes(config, facts, checkpoint))


def _resuming(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> Findings:
    trainer, origin = config.trainer, facts.origin
    changes = _changes(config, facts, checkpoint)
    if trainer.val_only and trainer.resume_mode == "auto" and is_another_students(config, facts, checkpoint):
        yield Note("validates", f"{MODEL}.path as it is, since {checkpoint.path} is another student's")
        return
    obstacles = list(_misfits(config, facts, checkpoint))
    if checkpoint.strategy == config.actor_rollout_ref.actor.strategy:  # the engines have few keys in common
        obstacles += [f"{_described(change)}, but {effect.text}" for change, effect in changes if effect.is_refused]
    for obstacle in obstacles:
        yield Refusal(f"{checkpoint.path} cannot be resumed: {obstacle}. Undo that; or {_new_run(facts, checkpoint)}")
    yield from _torch_can_load(facts, checkpoint)

    data_is_new = any(effect == NEW_DATA for _, effect in changes)
    facts.resume = {"step": checkpoint.step, "data_is_new": data_is_new}
    if not origin:
        yield Caution(f"{checkpoint.path} has no stored config, so nothing shows that it is this student's.")
    if trainer.val_only:
        yield Note("validates", f"step {checkpoint.step}, from {checkpoint.path}")
        return
    same = "; no setting has changed" if origin and not changes else ""
    yield Note("resumes", f"from step {checkpoint.step}, in {checkpoint.path}{same}")
    for change, effect in changes:
        yield Note("changed", f"{_described(change)}: {effect.text}{_copies(change, effect, facts)}")
    now = _conditions_now(config, facts)
    if origin:
        yield from _new_method_across_tokenizers(facts, origin)
    if origin and not obstacles and trainer.resume_mode == "auto" and has_default_name(facts):
        yield from _is_the_same_experiment(config, facts, changes, conditions_of(origin.config), now)
    if trainer.keep_best.count:
        yield from _scores_that_are_not_ranked(config, checkpoint, now)
    if not (checkpoint.path / "data.pt").exists():
        yield Caution(f"{checkpoint.path} has no data.pt, so the data starts at its beginning.")
    yield from _steps_are_left(config, facts, checkpoint.step, data_is_new)


def _torch_can_load(facts: Facts, checkpoint: Checkpoint) -> Findings:
    launch, installed = checkpoint.launch(), metadata.version("torch").partition("+")[0]
    release = launch.versions.get("torch", "").partition("+")[0] if launch else ""
    if release != installed and (unknown := checkpoint.class_unknown_to_torch()):
        yield facts.refusal_at_launch(
            f"{checkpoint.path} cannot be resumed: its shards hold a {unknown} that torch {installed} "
            f"cannot read. Install {f'torch=={release}, which' if release else 'the release of torch that'} saved it; "
            f"or {_new_run(facts, checkpoint)}"
        )


def _conditions_now(config: DictConfig, facts: Facts) -> Conditions:
    """As the trainer will find them."""
    teachers = {name: asdict(files.summary) for name, files in facts.teacher_files.items()}
    learnt = {"facts": {"teachers": teachers}, "tail": facts.tail, "fingerprints": facts.fingerprints}
    return conditions_of(_resolved(config) | {"verl_opd": learnt | {"math_reward_version": MATH_REWARD_VERSION}})


def _is_the_same_experiment(
    config: DictConfig, facts: Facts, changes: list[tuple[Change, Effect]], before: Conditions, now: Conditions
) -> Findings:
    spelt_out = {key for key in now if key.endswith((".alignment", ".chat_template")) and now[key] == before.get(key)}
    others = [
        _described(change)
        for change, effect in changes
        if effect not in (SAME_FILES, SAME_ORDER)
        and change.key not in spelt_out
        and makes_another_experiment(change, config, facts)
    ]
    if others:
        more = f"; and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        yield Refusal(
            f"trainer.experiment_name={config.trainer.experiment_name} is a default, and "
            f"{config.trainer.default_local_dir} holds another experiment: {'; '.join(others[:_MOST_NAMED])}{more}.\n"
            f"  To start a new run, add {to_start_anew(facts)}\n"
            f"  To go on from that run's last checkpoint with these changes, add {to_go_on(facts)}"
        )


def _scores_that_are_not_ranked(config: DictConfig, checkpoint: Checkpoint, now: Conditions) -> Findings:
    ledger, metric = CheckpointLedger(config.trainer.default_local_dir), config.trainer.keep_best.metric
    if not belongs_to_run(ledger, checkpoint):
        return
    scored = [entry for entry in ledger.entries if entry.step <= checkpoint.step and metric in entry.metrics]
    apart = {entry.step: keys for entry in scored if (keys := why_not_comparable(ledger, entry, now, metric))}
    if apart:
        yield Note(
            "keep_best",
            f"ranks only scores of the present validation. Those of step {', '.join(map(str, apart))} differ in "
            f"{', '.join(dict.fromkeys(key for keys in apart.values() for key in keys))}, and delete no checkpoint",
        )


def _new_method_across_tokenizers(facts: Facts, origin: Origin) -> Findings:
    """The releases with the earlier method are those that stored no `verl_opd.tail`."""
    stored = origin.config.get("verl_opd") or {}
    before = (stored.get("facts") or {}).get("teachers") or {}
    names = [teacher.name for teacher in facts.teachers if teacher.by_bytes]
    if "tail" in stored or not names or not any(summary.get("by_bytes") for summary in before.values()):
        return
    yield Note(
        "changed",
        f"the method across tokenizers, for {' and '.join(names)}: the run goes on with cells from the teacher's "
        "continuations, split by the student's tokenizer. Its losses and alignment metrics are not comparable "
        "with those of the earlier steps",
    )


def _described(change: Change) -> str:
    if change.before == change.now:
        what = "has been edited" if names_code(change.key) else "now holds other files"
        return f"{change.key}={brief(change.now, _LONGEST_PATH)} {what}"
    if ".env_vars." in change.key:  # it may be a secret
        return change.key
    return f"{change.key}={brief(change.now, _LONGEST_PATH)} was {brief(change.before, _LONGEST_PATH)}"


def _copies(change: Change, effect: Effect, facts: Facts) -> str:
    stored = (facts.origin.config.get("verl_opd") or {}).get("code") if facts.origin and effect != SAME_FILES else None
    copies = [entry["copy"] for entry in stored or () if entry["key"] == change.key]
    return f"; the earlier code is in its run folder, as {' and '.join(copies)}" if copies else ""


def _new_run(facts: Facts, checkpoint: Checkpoint) -> str:
    """It ends with the overrides, so that no full stop is copied with them."""
    afresh = f"start a new run with {to_start_anew(facts)}"
    if not checkpoint.student:
        return afresh
    return f"{afresh}\n  For a new run from these weights, add {to_start_anew(facts, checkpoint.student)}"


def _misfits(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> Iterator[str]:
    """What the checkpoint's own files show, so that this holds for those of stock verl too."""
    trainer, strategy, contents = config.trainer, config.actor_rollout_ref.actor.strategy, loaded_contents(config)
    if strategy != checkpoint.strategy:
        yield f"model_engine and {ACTOR}.strategy give {strategy}, but {checkpoint.strategy} wrote it"
        return
    ranks = trainer.nnodes * trainer.n_gpus_per_node
    if ranks != checkpoint.ranks and not is_megatron(config):
        yield f"trainer.nnodes × trainer.n_gpus_per_node is {ranks}, but its shards are for {checkpoint.ranks} rank(s)"
    if "model" not in contents and not (is_megatron(config) and "hf_model" in contents):
        yield f"{ACTOR}.checkpoint.load_contents has no model, so the weights would start again"
    if uses_critic(config) and not (checkpoint.path / "critic").is_dir():
        yield "algorithm.adv_estimator or critic.enable asks for a critic, but it has none"
    for teacher in facts.teachers:
        if teacher.ema is not None and not any(checkpoint.actor.glob(f"ema_{teacher.name}_world_size_*")):
            yield f"{teacher.setting('ema')} is set, but it has no averaged teacher"


def _steps_are_left(config: DictConfig, facts: Facts, step: int, data_is_new: bool) -> Findings:
    """verl counts epochs from step 0, at today's size of the data and of a batch."""
    trainer, dataset = config.trainer, facts.datasets.get("data.train_files")
    if dataset is None:
        return
    ends = {"trainer.total_epochs": len(dataset) // config.data.train_batch_size * trainer.total_epochs}
    if trainer.total_training_steps:
        ends["trainer.total_training_steps"] = trainer.total_training_steps
    if reached := [key for key, end in ends.items() if end <= step]:
        text = f"The run is at step {step} and ends at step {min(ends.values())}. Raise {' and '.join(reached)}"
        yield Refusal(f"{text}, or it never sees the new data.") if data_is_new else Caution(f"{text} to train on.")
