"""The plan: what a config will really do, in a few lines."""

from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.guards.findings import Caution, Note, Rewrite, Untested
from verl_opd.config.lookups import is_on_cpu, uses_openenv
from verl_opd.config.objective import Objective
from verl_opd.config.passes import data_parallel_size, field_needing_a_pass, mini_batches_per_step, old_log_prob_pass
from verl_opd.config.routing import EVERY_ROW
from verl_opd.config.spec import ModelSummary, RunSpec
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import brief, counted, shown
from verl_opd.errors import printable
from verl_opd.models.trial import ALONE, PACKED, PADDED
from verl_opd.objectives.fields import BATCH_SCOPE
from verl_opd.objectives.needs import Input
from verl_opd.objectives.slots import NamedFunction
from verl_opd.secrecy import hide_secrets
from verl_opd.services.access import proxy_for
from verl_opd.teachers.routes import ROUTES

_VERL_MODES = {
    "forward_kl_topk": "verl's truncated forward KL on the teacher's top {topk}, clamped at 0",
    "k1": "k1 as an advantage, which follows reverse KL",
    "k2": "k2 on the sampled token, whose gradient follows reverse KL",
    "k3": "k3 on the sampled token, whose gradient follows FORWARD KL, and is 0 once p/q > 13.6",
    "abs": "|log q − log p| on the sampled token, which follows no KL",
}
_ALIASES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_TAILS = {"bucket": "with a tail bucket", "renormalize": "renormalized", "sampled": "with the sampled tail"}
_PACKINGS = {
    PACKED: "samples are packed",
    PADDED: "samples are sorted by length and padded",
    ALONE: "samples run one at a time",
}


def describe_plan(
    config: DictConfig, spec: RunSpec, rewrites: list[Rewrite], cautions: list[Caution], notes: Sequence[Note] = ()
) -> str:
    rows = [("objective", _terms(config, spec))]
    rows += [("fields", _fields(function)) for function in spec.objective.functions if function.fields]
    rows += [("student", _student(config, spec))]
    rows += [
        ("teacher", _teacher(config, spec, *pair)) for pair in zip(spec.teachers, spec.teacher_models, strict=True)
    ]
    if len(spec.teachers) > len(spec.byte_teachers):
        vocabulary = spec.vocabulary
        stops = f"stop ids {list(vocabulary.stop_ids)}" + (" as one symbol" if vocabulary.merged_ids else "")
        why = " (as bytes are)" if spec.byte_teachers else " (servers give no other)"
        untempered = "" if vocabulary.temperature == spec.sampling.temperature else why
        rows.append(
            ("compared", f"at temperature {vocabulary.temperature:g}{untempered}, on {vocabulary.size:,} ids; {stops}")
        )
    rows += [
        ("rollouts", _rollouts(config)),
        ("old pass", _old_pass(config, spec)),
        ("reference", _reference(spec)),
        ("batch", _batch(config)),
    ]
    rows += [(note.label, note.text) for note in notes]
    rows += [("rewrote", f"{rewrite.key}={brief(rewrite.value)}: {rewrite.why}") for rewrite in rewrites]
    rows += [("warning", caution.text) for caution in cautions]
    return "\n".join(
        [
            f"verl-opd plan for algorithm={config.verl_opd.preset}",
            *(f"  {name:10} {printable(text)}" for name, text in rows),
        ]
    )


def describe_untested(untested: Sequence[Untested]) -> list[str]:
    advice = {True: "`verl-opd selftest` with the same overrides tries that", False: "Watch the first steps"}
    return [
        f"verl-opd has never run with {', '.join(named)}. {advice[is_selftested]}."
        for is_selftested in advice
        if (named := [each.what for each in untested if each.is_selftested == is_selftested])
    ]


def _terms(config: DictConfig, spec: RunSpec) -> str:
    objective, actor, terms = spec.objective, config.actor_rollout_ref.actor, []
    if objective.has_policy_loss:
        terms.append(f"{actor.policy_loss.loss_mode} policy loss on {_advantage(config, objective)}")
    if objective.loss_mode:
        terms.append(_times(objective.loss_coef) + _direct_loss(objective.loss_mode, objective))
    if objective.token_loss:
        terms.append(f"{_times(objective.token_loss_coef)}the token loss {_with_options(objective.token_loss)}")
    if objective.token_weight:
        terms[-1] += f", {'each ' if len(terms) > 1 else ''}weighted by {_with_options(objective.token_weight)}"
    if spec.given and spec.given.nll_coef:
        terms.append(f"{_times(spec.given.nll_coef)}the NLL of given answers")
    if actor.entropy_coeff:
        terms.append(f"an entropy bonus of {actor.entropy_coeff:g}")
    if actor.use_kl_loss:
        terms.append(f"{actor.kl_loss_coef:g} × {actor.kl_loss_type} to the reference")
    return f"{' + '.join(terms)}; {actor.loss_agg_mode}"


def _fields(function: NamedFunction) -> str:
    scope = ", once on the whole batch" if function.scope == BATCH_SCOPE else ""
    return f"{function} reads {', '.join(function.fields)}{scope}"


def _old_pass(config: DictConfig, spec: RunSpec) -> str:
    objective = spec.objective
    runs, why = old_log_prob_pass(config, objective, spec.student.dropout)
    is_kept = runs and objective.need_of(Input.OLD_LOG_PROBS) is not None
    if field := field_needing_a_pass(objective, bool(spec.byte_teachers), is_kept):
        return f"runs twice: {why}; and for {field}" if runs else f"runs: for {field}, with scope={BATCH_SCOPE}"
    return f"{'runs' if runs else 'skipped'}: {why}"


def _times(coef: float) -> str:
    return "" if coef == 1 else f"{coef:g} × "


def _with_options(function: NamedFunction) -> str:
    options = ", ".join(f"{name}={shown(value)}" for name, value in hide_secrets(function.options).items())
    return function.name + (f" ({options})" if options else "")


def _advantage(config: DictConfig, objective: Objective) -> str:
    estimator = config.algorithm.adv_estimator
    parts = [f"the {'grpo' if estimator == 'opd_grpo' else estimator} advantage"] if objective.task_rewards else []
    if term := objective.teacher_term:
        coef = f"{term.coef:g}" + ("" if term.final_coef is None else f" to {term.final_coef:g}")
        anew = ", taken anew at each update" if term.refresh else ""
        parts.append(f"the teacher term (coef {coef}, discount {term.discount:g}, clip {shown(term.clip)}{anew})")
    if not (custom_fn := objective.token_advantage):
        return " plus ".join(parts)
    given = parts if custom_fn.reads("advantage") else parts[:1] if custom_fn.reads("reward_advantage") else []
    return _with_options(custom_fn) + (f" of {' plus '.join(given)}" if given else "")


def _direct_loss(mode: str, objective: Objective) -> str:
    if objective.registered_loss:
        return f"{mode} from verl's registry" + (", as an advantage" if objective.loss_as_advantage else "")
    if not (divergence := objective.divergence):
        return _VERL_MODES[_ALIASES.get(mode, mode)].format(topk=objective.topk)
    name = "each teacher's divergence" if divergence.by_teacher else _with_options(divergence.function)
    if divergence.support == "full":
        return f"{name} on the whole vocabulary"
    tail = _TAILS[divergence.tail]
    return f"{name} on the {divergence.support.removesuffix('_topk')}'s top {objective.topk}, {tail}"


def _head(logit_free: bool, model: ModelSummary) -> str:
    if not logit_free:
        return "builds its logits (logit_free=false)"
    return f"builds its logits, since {model.logit_free_blocker}" if model.logit_free_blocker else "logit-free"


def _student(config: DictConfig, spec: RunSpec) -> str:
    devices = config.trainer.nnodes * config.trainer.n_gpus_per_node
    where = (
        f"{config.actor_rollout_ref.actor.strategy} on {counted(devices, 'CPU rank' if is_on_cpu(config) else 'GPU')}"
    )
    model = config.actor_rollout_ref.model
    name = _with_adapter(model.path, model.lora_adapter_path)
    return f"{name}, {where}; {_head(spec.logit_free, spec.student)}{_micro_batches(spec.student)}"


def _with_adapter(model: str | None, adapter: str | None) -> str:
    return f"{model} with the adapter {adapter}" if adapter else str(model)


def _micro_batches(model: ModelSummary) -> str:
    text = f"; {model.attention} attention, since {model.why_attention}" if model.why_attention else ""
    if model.packing:
        text += f"; {_PACKINGS[model.packing]}, since {model.why_packing or 'they do not affect each other'}"
    return text


def _teacher(config: DictConfig, spec: RunSpec, teacher: Teacher, model: ModelSummary) -> str:
    distillation = config.distillation
    frozen = "with its adapter off" if teacher.is_adapter_off else "frozen at the start"
    text = teacher.placement.description.format(
        model=_with_adapter(teacher.model_path, teacher.adapter_path),
        devices=counted(distillation.nnodes * distillation.n_gpus_per_node, "device"),
        url=teacher.url,
        server=_server(model.server) if model.server else "not contacted",
        kept=frozen if teacher.ema is None else f"as a moving average at rate {teacher.ema:g}",
    )
    if teacher.placement.on_engine:
        text += f"; {_head(spec.teachers_are_logit_free, model)}{_micro_batches(model)}"
    if need := spec.objective.need_of(Input.TEACHER_ENTROPY, teacher):
        text += f"; computes its entropy, for {need.by}"
    if spec.objective.asks_for_chosen_ids(teacher):
        text += "; is asked again for the student's top k, after one more pass of the student"
    if model.is_shown_images:
        text += "; sees images" + " through its own processor" * bool(teacher.prompt_spec.keys_in_use)
    if model.call_openers:
        text += "; writes tool calls otherwise, so it teaches when to call and not the call's text"
    if teacher.prompt_spec.has_teacher_template:
        text += "; reads its own chat template"
    if teacher.prompt_spec.prompt_key:
        text += f"; reads the column {teacher.prompt_spec.prompt_key}"
    if teacher.prompt_spec.prompt_fn:
        text += f"; its prompt comes from {teacher.prompt_spec.prompt_fn}"
    if teacher.url and proxy_for(teacher.url):
        text += "; through a proxy"
    divergence = spec.objective.divergence
    if divergence and divergence.by_teacher and spec.objective.has_divergence_to(teacher):
        text += f"; by {_with_options(divergence.function_of(teacher))}"
    if teacher.weight != 1 or len(spec.seats) > 1:
        text += f"; weight {teacher.weight:g}"
    if len(spec.teachers) == 1:
        return text
    rows = "every row" if teacher.key == EVERY_ROW else f"{distillation.teacher_key}={teacher.key}"
    return f"{teacher.name}: {text}; for {rows}"


def _server(found: dict[str, Any]) -> str:
    adapter = f", with its adapter {found['model']}" if found["is_adapter"] else ""
    return f"{found['kind']}{adapter}, by {ROUTES[found['kind']][found['route']].description}"


def _rollouts(config: DictConfig) -> str:
    rollout, correction = config.actor_rollout_ref.rollout, config.algorithm.rollout_correction
    text = f"{rollout.name}, {config.trainer.v1.trainer_mode}, temperature {rollout.temperature:g}"
    text += f", up to {rollout.response_length:,} tokens"
    if uses_openenv(config):
        text += f", up to {config.openenv.max_turns} turns in {config.openenv.url or config.openenv.app}"
    return text + (f"; {correction.rollout_is} importance weights" if correction.rollout_is else "")


def _reference(spec: RunSpec) -> str:
    if readers := [need.by for need in spec.objective.needs if need.input is Input.REFERENCE]:
        how = "runs, as the student with its adapter off" if spec.student_has_adapter else "loaded and run"
        return f"{how}, for {' and '.join(readers)}"
    return "neither loaded nor run: nothing reads it"


def _batch(config: DictConfig) -> str:
    prompts, samples = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    steps = mini_batches_per_step(config) * config.actor_rollout_ref.actor.ppo_epochs
    text = f"{counted(prompts, 'prompt')} × {counted(samples, 'sample')} = {counted(prompts * samples, 'sequence')}"
    ranks = counted(data_parallel_size(config), "data-parallel rank")
    rate = config.actor_rollout_ref.actor.optim.lr
    return f"{text}; {counted(steps, 'gradient step')} per policy iteration, over {ranks}; learning rate {rate:g}"
