"""The model card. Whatever a user wrote stands in it as code, which no reader of Markdown interprets."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from verl_opd.config.changes import settings_of
from verl_opd.config.fingerprints import ADAPTER, STUDENT
from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.config.objective import VERL_LOSS_MODES, tail_trained_with
from verl_opd.config.wording import counted, shown
from verl_opd.errors import printable
from verl_opd.export.choice import Choice
from verl_opd.export.overrides import Command, resumed_from
from verl_opd.export.privacy import Privacy, hub_name
from verl_opd.runs.folder import Launch
from verl_opd.runs.scores import Evaluation, select
from verl_opd.secrecy import HIDDEN

_LOSS, _SAMPLING = "distillation.distillation_loss", "actor_rollout_ref.rollout.val_kwargs"
_SCORE = re.compile(r"val-core/.+/(mean|pass)@\d+")
_UNSCORED = re.compile(r"val-core/unknown/reward/.*")  # earlier releases logged 0 for prompts that nothing scores
_OF_A_TEACHER = ("adapter_path", "key", "ema", "loss_mode", "prompt_key", "system_prompt", "prompt_fn")
_OF_THE_OBJECTIVE = {
    "algorithm.token_advantage.fn": "Token advantage",
    "algorithm.token_weight.fn": "Token weight",
    "algorithm.token_loss.fn": "Token loss",
    "distillation.off_policy.share": "Share of given answers",
}


@dataclass(frozen=True)
class Model:
    """What the folder holds."""

    name: str
    dtype: str
    stop_tokens: list[str]
    is_vision: bool
    trust_remote_code: bool
    rounding: str | None  # a sentence on the cast


def _fenced(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code(value: Any) -> str:
    text = printable(shown(value))
    fence, space = _fenced(text, 1), " " * (not text or text[0] in "` " or text[-1] in "` ")
    return f"{fence}{space}{text}{space}{fence}"


def _block(lines: list[str]) -> str:
    text = " \\\n  ".join(map(printable, lines))
    return f"{_fenced(text, 3)}bash\n{text}\n{_fenced(text, 3)}"


def _bullets(lines: Iterator[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


@dataclass(frozen=True)
class Card:
    model: Model
    choice: Choice
    command: Command
    launches: list[Launch]
    evaluations: list[Evaluation]
    privacy: Privacy

    def text(self) -> str:
        sections = {
            "Student": [_bullets(self._student())],
            "Teachers": [_bullets(self._teachers()) or "None."],
            "Objective": [_bullets(self._objective())],
            "Data": [_bullets(self._data())],
            "Scores": list(self._scores()) or ["This checkpoint was not validated."],
            "Command": list(self._command()),
        }
        parts = [self._front_matter(), f"# {code(self.privacy.text(self.model.name))}"]
        parts.append(f"Step {self.choice.checkpoint.step:,} of a run of verl-opd, a plugin for verl.")
        for title, paragraphs in sections.items():
            parts += [f"## {title}", *paragraphs]
        return "\n\n".join(parts) + "\n"

    def _get(self, key: str) -> Any:
        return select(self.choice.config, key)

    def _shown(self, key: str, value: Any = None) -> str:
        public = self.privacy.setting(key, self._get(key) if value is None else value)
        return ", ".join(map(code, public if isinstance(public, list) else [public]))

    def _front_matter(self) -> str:
        fields: dict[str, Any] = {
            "library_name": "transformers",
            "pipeline_tag": "image-text-to-text" if self.model.is_vision else "text-generation",
            "tags": ["verl-opd", *["on-policy-distillation"] * bool(self._get("distillation.enabled"))],
        }
        if (base := hub_name(self._get(STUDENT))) and self.privacy.text(base) == base:
            fields["base_model"] = base
        return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"

    def _student(self) -> Iterator[str]:
        model = self.model
        yield f"Trained from {self._shown(STUDENT)}" + (f" with {self._shown(ADAPTER)}" if self._get(ADAPTER) else "")
        if checkpoint := resumed_from(self.launches):
            yield f"The first {counted(self.launches[0].step, 'step')} were those of {self._shown(STUDENT, checkpoint)}"
        if any(self._get(f"actor_rollout_ref.model.{key}") for key in ("lora_rank", "lora.rank", "lora_adapter_path")):
            yield "Trained with LoRA. The adapter is merged in"
        yield f"Weights in {model.dtype}" + (f". {model.rounding}" if model.rounding else "")
        yield f"Stops at {', '.join(map(code, model.stop_tokens)) or 'no token'}"
        for key, value in settings_of(self._get("data.apply_chat_template_kwargs") or {}):
            if key != "chat_template":
                public = self.privacy.setting(f"data.apply_chat_template_kwargs.{key}", value, is_declared=False)
                yield f"Its chat template was given {code(f'{self.privacy.key(key)}={shown(public)}')}"
        if model.trust_remote_code:
            yield "It has code of its own, and loads with `trust_remote_code=True`"

    def _teachers(self) -> Iterator[str]:
        for name in self._get("verl_opd.facts.teachers") or ():
            key = f"distillation.teacher_models.{name}"
            entry = self._get(key) or {}
            source = next((f"{key}.{each}" for each in ("model_path", "served_model_name") if entry.get(each)), None)
            model = (
                self._shown(source) if source else "a model on a server" if entry.get("url") else "the student itself"
            )
            details = [
                f"{each} {self._shown(f'{key}.{each}')}" for each in _OF_A_TEACHER if entry.get(each) is not None
            ]
            details += [f"weight {code(entry['weight'])}"] if entry.get("weight", 1) != 1 else []
            yield ", ".join([f"{code(name)}: {model}", *details])

    def _objective(self) -> Iterator[str]:
        yield f"Preset: {self._shown('verl_opd.preset')}"
        if self._get("distillation.enabled") and (mode := self._get(f"{_LOSS}.loss_mode")):
            support, tail, over = self._get(f"{_LOSS}.support"), tail_trained_with(self.choice.config), ""
            if mode not in VERL_LOSS_MODES and not self._get("verl_opd.registered_loss"):
                top = f"the {str(support).removesuffix('_topk')}'s top {self._get(f'{_LOSS}.topk')}"
                over = " on the whole vocabulary" if support == "full" else f" on {top}, with the tail {code(tail)}"
            yield f"Distillation loss: {self._shown(f'{_LOSS}.loss_mode')}{over}"
        if self._get("distillation.enabled") and self._get(f"{_LOSS}.use_policy_gradient"):
            yield "The teacher's log-probs are the advantage of a policy loss"
        if self._get("algorithm.adv_estimator") != "opd":
            yield f"Advantage estimator: {self._shown('algorithm.adv_estimator')}"
        yield from (f"{label}: {self._shown(key)}" for key, label in _OF_THE_OBJECTIVE.items() if self._get(key))
        if self._get("actor_rollout_ref.actor.use_kl_loss"):
            yield f"KL to the reference, times {self._shown('actor_rollout_ref.actor.kl_loss_coef')}"
        yield f"Learning rate: {self._shown('actor_rollout_ref.actor.optim.lr')}"

    def _data(self) -> Iterator[str]:
        origin = self.choice.checkpoint.origin()
        size = f" ({counted(origin.prompts, 'prompt')})" if origin and origin.prompts else ""
        yield f"Training: {self._shown('data.train_files')}{size}"
        yield (
            f"In a step: {counted(self._get('data.train_batch_size'), 'prompt')}, each with "
            f"{counted(self._get('actor_rollout_ref.rollout.n'), 'answer')} of up to "
            f"{counted(self._get('data.max_response_length'), 'token')}"
        )
        for key, label in {"reward.custom_reward_function.path": "Reward", "openenv.app": "Environment"}.items():
            if self._get(key):
                yield f"{label}: {self._shown(key)}"

    def _validated_with(self, key: str) -> Any:
        """A resume may have validated the checkpoint again, under other settings."""
        value = (self.choice.validation.conditions or {}).get(key, self._get(key))
        return value["path"] if isinstance(value, dict) else value

    def _scores(self) -> Iterator[str]:
        chosen_by = self.choice.chosen_by
        scores = {
            name: value
            for name, value in self.choice.validation.metrics.items()
            if name in (TEACHER_KL_METRIC, chosen_by) or _SCORE.fullmatch(name)
            if value or not _UNSCORED.fullmatch(name)
        }
        if scores:
            keys = [f"data.{name}" for name in ("val_files", "val_max_samples", "max_response_length")]
            keys += [f"{_SAMPLING}.n", f"{_SAMPLING}.temperature"]
            settings = {key: self._validated_with(key) for key in keys}
            yield f"The run's validation of this checkpoint, {self._on(settings)}:"
            yield _bullets(f"{code(self.privacy.metric(name))}: {value:.4g}" for name, value in scores.items())
        if chosen_by:
            yield (
                f"This checkpoint was chosen by {code(self.privacy.metric(chosen_by))} on these same prompts, so its "
                "scores on them are likely to be better than on new ones."
            )
        yield from self._evaluation()
        if (scores or chosen_by) and self.model.rounding:
            yield "The scores were measured before the cast."

    def _evaluation(self) -> Iterator[str]:
        """The latest one of this checkpoint."""
        name = self.choice.checkpoint.path.name
        found = [(each, m) for each in self.evaluations for m in each.models if m.name == name and not m.is_teacher]
        for evaluation, model in found[-1:]:
            lines = [
                f"{code(self.privacy.source(source))}: {statistics.fmean(each.by_prompt.values()):.4g}, the mean over "
                + counted(len(each.by_prompt), "prompt")
                + (
                    f", without {counted(sum(each.failed.values()), 'answer')} whose reward failed"
                    if each.failed
                    else ""
                )
                for source, each in model.sources.items()
                if each.by_prompt
            ]
            if lines:
                same = _names(evaluation.settings["data.val_files"]) & _names(self._validated_with("data.val_files"))
                again = ". It was chosen on prompts of that name" if same and self.choice.chosen_by else ""
                yield f"`verl-opd eval` of this checkpoint, {self._on(evaluation.settings)}{again}:"
                yield _bullets(iter(lines))

    def _on(self, settings: dict[str, Any]) -> str:
        files = settings["data.val_files"]
        trained = " (also its training data)" if _paths(files) & _paths(self._get("data.train_files")) else ""
        part = f"at most {counted(most, 'prompt')} of " if (most := settings["data.val_max_samples"] or 0) > 0 else ""
        return f"on {part}{self._shown('data.val_files', files)}{trained}, with {Evaluation(settings).sampling}"

    def _command(self) -> Iterator[str]:
        yield _block(["python -m verl.trainer.main_ppo", *self.command.overrides])
        yield f"Local files go by their names alone, and `{HIDDEN}` stands for a value that may be private."
        for step, overrides in sorted(self.command.earlier.items()):
            yield f"Up to step {step:,}, the run had these settings instead:"
            yield _block(overrides)
        if launch := self.choice.checkpoint.launch():
            yield f"It ran on {', '.join(code(f'{name} {version}') for name, version in launch.versions.items())}."


def _paths(files: Any) -> set[str]:
    return set(map(str, files if isinstance(files, list) else [files]))


def _names(files: Any) -> set[str]:
    return {path.rpartition("/")[2] for path in _paths(files)}
