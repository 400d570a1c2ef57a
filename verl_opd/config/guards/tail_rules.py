"""Decides what `tail=auto` takes, and refuses `tail=sampled` where its estimate would be biased."""

from collections.abc import Iterator

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, ROLLOUT, Findings, Note, Refusal, Rewrite
from verl_opd.config.guards.sampler_rules import custom_loop, cuts_of, reports_what_it_samples
from verl_opd.config.objective import Objective, tail_trained_with
from verl_opd.config.passes import Reason, samples_are_stale, tail_reads_sampler
from verl_opd.config.teachers import Teacher, compared_temperature
from verl_opd.config.wording import shown
from verl_opd.core.sampled_tail import SAMPLED_TAIL, reverse_kl_share

_TAIL = f"{LOSS}.tail"
# verl names the temperature, the cuts and the repetition penalty in each request, so no other default reaches it.
_DISTORTING_OPTIONS = {"vllm": "logits_processors", "sglang": "preferred_sampling_params"}


def keeps_the_bucket(teacher: Teacher, facts: Facts) -> bool:
    """Whether this teacher's rows cannot have the sampled tail."""
    return teacher.by_bytes and teacher.name not in facts.with_the_students_tokens


def reasons_against_sampled_tail(config: DictConfig, facts: Facts) -> list[Reason]:
    """Each is enough for `auto` to take the bucket, and for `sampled` to be refused."""
    teachers = [teacher for teacher in facts.teachers if teacher.weight]
    reasons = [*_in_the_objective(facts.objective, teachers), *_in_the_sampling(config, facts)]
    if teachers and all(keeps_the_bucket(teacher, facts) for teacher in teachers):
        reasons.append(_compared_by_bytes(teachers[0]))
    if (given := given_answers_of(config, facts.objective)) and given.replace_every_rollout:
        key = "distillation.off_policy"
        reasons.append(Reason(f"with {key}.share=1 the student samples no answer", f"{key}.share=0.5"))
    return reasons


def _compared_by_bytes(teacher: Teacher) -> Reason:
    return Reason(
        f"{teacher.named} is compared by bytes", f"{teacher.setting('model_path')} to a teacher that is compared by ids"
    )


def _in_the_objective(objective: Objective, teachers: list[Teacher]) -> Iterator[Reason]:
    divergence = objective.divergence
    functions = [*map(divergence.function_of, teachers)] or [divergence.function] if divergence else []
    if not any(reverse_kl_share(function.load()) for function in functions):
        key = functions[0].slot.key if functions else f"{LOSS}.loss_mode"
        weight = functions[0].options.get("reverse_weight") if functions else None
        mode = f"{key}={functions[0].name if functions else shown(objective.loss_mode)}"
        mode += "" if weight is None else f" at reverse_weight={weight}"
        yield Reason(f"{mode} has no term of reverse KL on a top k", f"{key}=reverse_kl")
    if divergence and divergence.support == "full":
        yield Reason(f"{LOSS}.support=full leaves no tail", f"{LOSS}.support=teacher_topk")
    if objective.loss_max_clamp is not None:
        key = f"{LOSS}.loss_max_clamp"
        yield Reason(f"{key}={objective.loss_max_clamp} would cut the estimate's large values", f"{key}=null")
    for function in objective.functions:
        for name, field in function.fields.items():
            if field.kind == "divergence":
                cause = f"{function} reads {name}, which would be a noisy estimate"
            elif function is objective.token_weight and field.follows_the_token:
                cause = f"{function} reads {name}, so its weight would follow the sampled token"
            else:
                continue
            yield Reason(cause, f"{function.slot.key} to a function that does not read {name}")


def _in_the_sampling(config: DictConfig, facts: Facts) -> Iterator[Reason]:
    rollout = config.actor_rollout_ref.rollout
    temperature = f"{ROLLOUT}.temperature"
    if rollout.temperature == 0:
        yield Reason(f"{temperature}=0 samples greedily", f"{temperature}=1")
    elif rollout.temperature != compared_temperature(config, facts.teachers):
        cause = f"answers are sampled at {temperature}={rollout.temperature}, and compared with the teacher at 1"
        yield Reason(cause, f"{temperature}=1")
    for key, off in cuts_of(rollout).items():
        yield Reason(f"{ROLLOUT}.{key}={rollout[key]} keeps tokens from being sampled", f"{ROLLOUT}.{key}={off}")
    if option := _DISTORTING_OPTIONS.get(rollout.name):
        key = f"{ROLLOUT}.engine_kwargs.{rollout.name}.{option}"
        if OmegaConf.select(config, key):
            yield Reason(f"{key} may change what is sampled", f"{key}=null")
    if samples_are_stale(config, facts.has_dropout) and not reports_what_it_samples(rollout):
        key = f"{ROLLOUT}.logprobs_mode"
        cause = f"stale answers need the log-probs that were sampled from, and {key}={shown(rollout.logprobs_mode)}"
        yield Reason(f"{cause} gives others", f"{key}=processed_logprobs")


def _automatic(config: DictConfig, facts: Facts, reasons: list[Reason]) -> tuple[str, str]:
    """The tail that `auto` takes, and why."""
    trained = tail_trained_with(facts.origin.config) if facts.origin else None
    is_valid = {SAMPLED_TAIL: not reasons, "renormalize": config.distillation.distillation_loss.topk > 1}
    if trained and is_valid.get(trained, True):
        other = "" if reasons or trained == SAMPLED_TAIL else f"; {_TAIL}={SAMPLED_TAIL} would see the whole reverse KL"
        return trained, f"the checkpoint was trained with it{other}"
    instead = f"; the checkpoint was trained with {trained}" if trained else ""
    if reasons:
        return "bucket", reasons[0].cause + instead
    if loop := custom_loop(config, facts):
        doubt = f"your agent loop ({loop}) may change what is sampled; if it does not, set {_TAIL}={SAMPLED_TAIL}"
        return "bucket", doubt + instead
    return SAMPLED_TAIL, f"answers are sampled from the whole distribution that is compared{instead}"


def tail_is_chosen(config: DictConfig, facts: Facts) -> Findings:
    loss, teachers = config.distillation.distillation_loss, facts.teachers
    if not teachers or config.trainer.val_only:
        return
    reasons = reasons_against_sampled_tail(config, facts)
    bucketed = [teacher for teacher in teachers if teacher.weight and keeps_the_bucket(teacher, facts)]
    if loss.tail == SAMPLED_TAIL and (reasons or bucketed):
        for reason in dict.fromkeys([*reasons, *map(_compared_by_bytes, bucketed)]):
            yield Refusal(f"{_TAIL}={SAMPLED_TAIL} is not valid: {reason.cause}. Set {reason.remedy}, or {_TAIL}=auto.")
        facts.objective = facts.objective.with_tail("bucket")  # so that no later rule refuses the same again
        return
    if not facts.objective.divergence or loss.support == "full":
        return
    tail, why = _automatic(config, facts, reasons) if loss.tail == "auto" else (loss.tail, f"{_TAIL} is set to it")
    facts.tail, facts.objective = tail, facts.objective.with_tail(tail)
    if tail == SAMPLED_TAIL and bucketed:
        why += f"; the rows of {' and '.join(teacher.name for teacher in bucketed)}, compared by bytes, keep the bucket"
    yield Note("tail", f"{tail}: {why}")
    if tail_reads_sampler(config, facts.objective, facts.has_dropout):
        yield Rewrite(f"{ROLLOUT}.calculate_log_probs", True, "the sampled tail corrects stale answers with them")
