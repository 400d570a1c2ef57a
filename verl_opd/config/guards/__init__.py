"""A config in; the config to run and its plan out, or a refusal with every problem. `phases` lists the rules."""

import copy
from dataclasses import asdict, dataclass, field, replace

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, InterpolationResolutionError

from verl_opd.config.comparable_scores import MATH_REWARD_VERSION
from verl_opd.config.guards import memory_rules
from verl_opd.config.guards.facts import Facts, Inspector
from verl_opd.config.guards.findings import Caution, Note, Refusal, Refused, Removal, Rewrite, Untested
from verl_opd.config.guards.phases import EVALUATION, GENERATION, KEYS_ALONE, PRECONDITIONS, TRAINING, Phases, Rule
from verl_opd.config.guards.plan import describe_plan, describe_untested
from verl_opd.config.spec import spec_from
from verl_opd.config.stored import as_asked
from verl_opd.errors import first_line
from verl_opd.objectives.needs import Input
from verl_opd.releases import VERL, VERL_RELEASES

_ABSENT = object()


@dataclass(frozen=True)
class Guarded:
    asked: DictConfig  # what a run folder stores, to be launched again
    config: DictConfig  # what runs
    plan: str


@dataclass
class _Outcome:
    config: DictConfig
    facts: Facts
    refusals: list[str] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    changes: list[Rewrite] = field(default_factory=list)

    def follow(self, rules: tuple[Rule, ...], may_rewrite: bool) -> None:
        for finding in (finding for rule in rules for finding in rule(self.config, self.facts)):
            if isinstance(finding, Refusal):
                self.refusals.append(finding.text)
            elif isinstance(finding, Caution):
                self.cautions.append(finding)
            elif isinstance(finding, Note):
                self.notes.append(finding)
            elif isinstance(finding, Untested):
                self.untested.append(finding)
            else:
                assert may_rewrite, f"{finding.key} is rewritten in a phase that only reads the config"
                if isinstance(finding, Removal):
                    _remove(self.config, finding.key)
                elif OmegaConf.select(self.config, finding.key, default=_ABSENT) != finding.value:
                    OmegaConf.update(self.config, finding.key, finding.value, merge=False, force_add=True)
                    self.changes.append(finding)


def _remove(config: DictConfig, key: str) -> None:
    path, _, name = key.rpartition(".")
    with open_dict(config):
        OmegaConf.select(config, path).pop(name, None)


def apply_guards(config: DictConfig, inspector: Inspector, launching: bool) -> Guarded:
    """Raises `Refused` with every problem. `config` is left as it is."""
    outcome = _through(TRAINING, config, inspector, launching)
    config, facts = outcome.config, outcome.facts
    try:
        inspector.run_verl_checks(config, facts.objective.need_of(Input.REFERENCE) is not None)
    except Exception as error:
        raise Refused([f"verl's own check fails: {first_line(error)}. Correct that key."]) from None
    outcome.follow((memory_rules.memory_is_estimated,), may_rewrite=False)  # only a sound config has an estimate
    spec, listed = spec_from(config, facts.objective, facts.teachers), [each for each in outcome.changes if each.why]
    notes = [*outcome.notes, *(Note("untested", text) for text in describe_untested(outcome.untested))]
    return Guarded(facts.asked, config, describe_plan(config, spec, listed, outcome.cautions, notes))


def guard_generation(config: DictConfig, inspector: Inspector) -> tuple[DictConfig, Facts, list[str]]:
    """The rules for the teachers' own answers. Gives a rewritten copy and what is untested, or raises `Refused`."""
    outcome = _through(GENERATION, config, inspector, launching=True)
    return outcome.config, outcome.facts, describe_untested(outcome.untested)


def guard_evaluation(config: DictConfig, inspector: Inspector) -> tuple[DictConfig, Facts, list[str]]:
    """Gives a rewritten copy and the warnings that concern a validation, or raises `Refused`."""
    outcome = _through(EVALUATION, config, inspector, launching=True)
    about_prompts = [each.text for each in outcome.cautions if "data.val_files" in each.text]
    return outcome.config, outcome.facts, [*about_prompts, *describe_untested(outcome.untested)]


def guard_keys(config: DictConfig, inspector: Inspector) -> DictConfig:
    """Opens no model and no data. Gives a copy that has every key, or raises `Refused`."""
    return _follow(KEYS_ALONE, config, inspector, launching=False).config


def _through(phases: Phases, config: DictConfig, inspector: Inspector, launching: bool) -> _Outcome:
    outcome = _follow(phases, config, inspector, launching)
    record(outcome.facts, outcome.config)
    return outcome


def _follow(phases: Phases, config: DictConfig, inspector: Inspector, launching: bool) -> _Outcome:
    asked = as_asked(config, inspector.verls_defaults)
    outcome = _Outcome(copy.deepcopy(asked), Facts(inspector, launching, asked, phases.runs_the_student))
    outcome.follow(PRECONDITIONS, may_rewrite=False)
    if outcome.refusals:
        raise Refused(outcome.refusals)
    try:
        outcome.follow(phases.read, may_rewrite=True)
        outcome.follow(phases.learn, may_rewrite=False)
        outcome.follow(phases.decide, may_rewrite=True)
        outcome.follow(phases.refuse, may_rewrite=False)
    except InterpolationResolutionError as error:
        outcome.refusals.append(f"{error.full_key} cannot be resolved ({first_line(error)}). Correct its ${{...}}.")
    except ConfigAttributeError as error:
        outcome.refusals.append(
            f"The config has no key {error.full_key}, which verl-opd reads. If an override removes it, leave that out. "
            f"Otherwise this verl has dropped it. {replace(VERL, pinned=VERL_RELEASES[-1]).remedy}"
        )
    if outcome.refusals:
        raise Refused(outcome.refusals)
    return outcome


def record(facts: Facts, config: DictConfig) -> None:
    """The config is all that verl hands to the cluster's processes, so the results travel in it. No rule reads them."""
    assert facts.student
    teachers = {name: asdict(files.summary) for name, files in facts.teacher_files.items()}
    results = {
        "facts": {"student": asdict(facts.student.summary), "teachers": teachers},
        "registered_loss": facts.registered_loss,
        "tail": facts.tail,
        "math_reward_version": MATH_REWARD_VERSION,
        "fingerprints": facts.fingerprints,
        "resume": facts.resume,
        "launch_marker": None,  # the launch sets these three
        "code": None,
        "evaluation_dir": None,
    }
    for key, value in results.items():
        OmegaConf.update(config, f"verl_opd.{key}", value, merge=False, force_add=True)
