"""Plans a resume: from which checkpoint, with which changes, and whether the checkpoint still means anything."""

from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from verl_opd.config.changes import Change, changes_since
from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, Caution, Findings, Note, Refusal, brief
from verl_opd.config.guards.resume_effects import NEW_DATA, STUDENT, Effect, Effects, fingerprints_of
from verl_opd.config.lookups import TEACHER_KL_METRIC, is_megatron, loaded_contents, uses_critic
from verl_opd.config.objective import tail_trained_with
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger, Progress
from verl_opd.runs.resume import Checkpoint, Origin, checkpoints_in, newest_whole, own_checkpoints

_AFRESH = "set another trainer.experiment_name or trainer.default_local_dir to start a new run"
_LONGEST_PATH = 200


def checkpoint_is_found(config: DictConfig, facts: Facts) -> Findings:
    facts.fingerprints = fingerprints_of(config)
    try:
        checkpoint, findings = _chosen_checkpoint(config)
        yield from findings
        facts.checkpoint, facts.origin = checkpoint, checkpoint.origin() if checkpoint else None
    except UserError as error:
        yield Refusal(str(error))


def resume_is_planned(config: DictConfig, facts: Facts) -> Findings:
    """The last decision, since it compares the settings as they will run."""
    try:
        if facts.checkpoint and facts.student:
            yield from _resuming(config, facts, facts.checkpoint)
        if not config.trainer.val_only:
            yield from _overwritten(config, facts.checkpoint)
    except UserError as error:
        if facts.checkpoint:  # otherwise it has been refused already
            yield Refusal(str(error))


def _chosen_checkpoint(config: DictConfig) -> tuple[Checkpoint | None, list[Refusal | Caution]]:
    trainer, contents = config.trainer, loaded_contents(config)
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
        if flaw := named.flaw(contents):
            return None, [Refusal(f"{key} {flaw}. Name another checkpoint, {loading}.")]
        return named, []
    checkpoint, flaws = newest_whole(ledger.folder, contents)
    if checkpoint:
        return checkpoint, [Caution(f"{flaw}, so an earlier checkpoint is taken.") for flaw in flaws]
    if flaws:
        return None, [Refusal(f"No checkpoint can be resumed: {flaws[0]}. Restore it, {loading}; or {_AFRESH}.")]
    if ledger.latest is not None and (others := [c for c in checkpoints_in(ledger.folder) if not c.flaw(contents)]):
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
    return [(change, effects.of(change)) for change in found + effects.replaced_files(found)]


def is_another_students(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> bool:
    return any(change.key == STUDENT and effect.is_refused for change, effect in _changes(config, facts, checkpoint))


def _resuming(config: DictConfig, facts: Facts, checkpoint: Checkpoint) -> Findings:
    trainer, origin = config.trainer, facts.origin
    Progress.load(checkpoint.path)  # a damaged file is refused now, and not inside the cluster
    changes = _changes(config, facts, checkpoint)
    if trainer.val_only and trainer.resume_mode == "auto" and is_another_students(config, facts, checkpoint):
        yield Note("validates", f"{MODEL}.path as it is, since {checkpoint.path} is another student's")
        return
    obstacles = list(_misfits(config, facts, checkpoint))
    if checkpoint.strategy == config.actor_rollout_ref.actor.strategy:  # the engines have few keys in common
        obstacles += [f"{_described(change)}, but {effect.text}" for change, effect in changes if effect.is_refused]
    for obstacle in obstacles:
        yield Refusal(f"{checkpoint.path} cannot be resumed: {obstacle}. {_ways_on(checkpoint)}")

    data_is_new = any(effect == NEW_DATA for _, effect in changes)
    facts.resume = {"step": checkpoint.step, "data_is_new": data_is_new}
    if not origin:
        yield Caution(f"{checkpoint.path} has no stored config, so nothing shows that it is this student's.")
    if trainer.val_only:
        yield Note("validates", f"step {checkpoint.step}, from {checkpoint.path}")
        return
    same = "; no setting has changed" if origin and not changes else ""
    yield Note("resumes", f"from step {checkpoint.step}, in {checkpoint.path}{same}")
    yield from (Note("changed", f"{_described(change)}: {effect.text}") for change, effect in changes)
    if origin:
        yield from _new_method_across_tokenizers(config, facts, checkpoint, origin)
    if not (checkpoint.path / "data.pt").exists():
        yield Caution(f"{checkpoint.path} has no data.pt, so the data starts at its beginning.")
    yield from _steps_are_left(config, facts, checkpoint.step, data_is_new)


def _new_method_across_tokenizers(config: DictConfig, facts: Facts, checkpoint: Checkpoint, origin: Origin) -> Findings:
    """The releases with the earlier method are those that stored no `verl_opd.tail`."""
    stored, trainer = origin.config.get("verl_opd") or {}, config.trainer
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
    is_ranked = trainer.keep_best.count and trainer.keep_best.metric == TEACHER_KL_METRIC
    if is_ranked and CheckpointLedger(trainer.default_local_dir).best(TEACHER_KL_METRIC, 1, lowest=True):
        yield Refusal(
            f"trainer.keep_best.metric={TEACHER_KL_METRIC} would delete checkpoints by scores of the earlier method "
            "across tokenizers. Set trainer.keep_best.count=null; or go on in another trainer.default_local_dir, with "
            f"trainer.resume_mode=resume_path and trainer.resume_from_path={checkpoint.path}."
        )


def _described(change: Change) -> str:
    if change.before == change.now:
        return f"{change.key}={brief(change.now, _LONGEST_PATH)} now holds other files"
    if ".env_vars." in change.key:  # it may be a secret
        return change.key
    return f"{change.key}={brief(change.now, _LONGEST_PATH)} was {brief(change.before, _LONGEST_PATH)}"


def _ways_on(checkpoint: Checkpoint) -> str:
    student = checkpoint.student
    from_weights = f", with {MODEL}.path={student} if it should go on from these weights" if student else ""
    return f"Undo that; or {_AFRESH}{from_weights}."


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


def _overwritten(config: DictConfig, resumed: Checkpoint | None) -> Findings:
    folder, start = Path(config.trainer.default_local_dir), resumed.step if resumed else 0
    own = (
        {each.step for each in own_checkpoints(CheckpointLedger(folder))}
        if config.trainer.resume_mode != "auto"
        else ()
    )
    if later := sorted(step for step in own if step > start):
        yield Caution(
            f"trainer.resume_mode={config.trainer.resume_mode} starts at step {start}, but {folder} has checkpoints up "
            f"to step {later[-1]}, which it overwrites as it reaches them. With auto, it goes on from the latest."
        )
