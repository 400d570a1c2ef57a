"""Counts the prompts that pass the length filter, and sees that there are enough for the run."""

from omegaconf import DictConfig

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts, PromptCount
from verl_opd.config.guards.findings import Caution, Findings, Note, Refusal, Rewrite
from verl_opd.config.lookups import validates

_TRAINING, _VALIDATION = "data.train_files", "data.val_files"
_EPOCHS, _STEPS, _LIMIT = "trainer.total_epochs", "trainer.total_training_steps", "data.max_prompt_length"


def prompts_are_counted(config: DictConfig, facts: Facts) -> Findings:
    data, trainer = config.data, config.trainer
    batches = -(-(trainer.total_training_steps or 1) // trainer.total_epochs)
    for key, dataset in facts.datasets.items():
        table, size = facts.tables.get(key), len(dataset)
        if table is not None and size and not (data.custom_cls.path or isinstance(table[0].get(data.prompt_key), list)):
            yield Refusal(
                f"{key} has no column data.prompt_key={data.prompt_key} of chat messages; it has "
                f"{', '.join(table.column_names)}. Convert it with `verl-opd prepare`, or set data.prompt_key."
            )
        elif key == _VALIDATION and _is_known_to_have_one(config, facts):
            facts.prompt_counts[key] = PromptCount(1, 1)
        elif table is not None and data.filter_overlong_prompts and facts.student and facts.student.chat_template:
            enough = batches * data.train_batch_size if key == _TRAINING else size if validates(config) else 1
            facts.prompt_counts[key] = facts.inspector.count_short_enough(config, dataset, key == _TRAINING, enough)
        else:
            facts.prompt_counts[key] = PromptCount(size, size)


def _is_known_to_have_one(config: DictConfig, facts: Facts) -> bool:
    """Without validation, verl still needs one such prompt, and the training files stand in."""
    count, data = facts.prompt_counts.get(_TRAINING), config.data
    is_stand_in = data.val_files == data.train_files and not validates(config)
    return bool(is_stand_in and count and count.fitting == count.seen)


def epochs_last_for_the_steps(config: DictConfig, facts: Facts) -> Findings:
    trainer, count = config.trainer, facts.prompt_counts.get(_TRAINING)
    batches = count.fitting // config.data.train_batch_size if count else 0
    if not batches or (trainer.total_training_steps or 0) <= batches * trainer.total_epochs:
        return
    verls = facts.inspector.verls_defaults(False)["trainer"]["total_epochs"]
    if facts.is_left_at(_EPOCHS, verls) or facts.typed_keys & {_EPOCHS, _STEPS} == {_STEPS}:
        epochs = -(-trainer.total_training_steps // batches)
        yield Rewrite(_EPOCHS, epochs, f"{trainer.total_epochs} would end the run before {_STEPS}")
    else:
        yield Caution(f"{_EPOCHS}={trainer.total_epochs} ends the run before {_STEPS}. Raise {_EPOCHS}.")


def prompts_are_enough(config: DictConfig, facts: Facts) -> Findings:
    limit = f"{_LIMIT}={config.data.max_prompt_length}"
    for key, count in facts.prompt_counts.items():
        size, kept, dropped = len(facts.datasets[key]), count.fitting, count.seen - count.fitting
        needed = config.data.train_batch_size if key == _TRAINING else 1
        too_long = f"{dropped:,} of the {'first ' if count.seen < size else ''}{count.seen:,} prompts of {key}"
        if kept < needed:
            short = f", of which {kept} fit {limit}" if dropped else ""
            wanted = f"one batch is data.train_batch_size={needed}" if key == _TRAINING else "validation needs one"
            remedy = f"Set data.train_batch_size={kept}" if kept else "Add prompts"
            yield Refusal(
                f"{key} has {size} prompts{short}, but {wanted}. {remedy}{f', or raise {_LIMIT}' if short else ''}."
            )
        elif not dropped or (key == _VALIDATION and not validates(config)):
            continue
        elif dropped > kept and facts.is_left_at(_LIMIT, base_defaults()["data"]["max_prompt_length"]):
            yield Refusal(
                f"{too_long} are longer than the default {_LIMIT}, and would be left out. Raise it; or set {limit} "
                "if that is meant."
            )
        elif key == _TRAINING:
            yield Note("left out", f"{too_long}, which are longer than {limit}")
        else:
            yield Note("validates", f"on {kept:,} of the {size:,} prompts of {key}")
            yield Caution(
                f"{too_long} are longer than {limit}, so scores are over the other {kept:,}. "
                "Raise it to score them all."
            )
