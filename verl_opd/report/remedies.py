"""The overrides that a flag suggests. Each function gives none where the run has that setting, or cannot take it."""

from verl_opd.report.runs import Run

_LOSS = "distillation.distillation_loss"


def lower_rate(run: Run) -> list[str]:
    rate = run.setting(key := "actor_rollout_ref.actor.optim.lr")
    return [f"{key}={rate / 3:.1e}"] if isinstance(rate, int | float) and rate > 0 else []


def longer_answers(run: Run) -> list[str]:
    limit = run.setting(key := "data.max_response_length")
    return [f"{key}={2 * limit}"] if isinstance(limit, int) else []


def more_forward_kl(run: Run) -> list[str]:
    mode, weight = run.setting(f"{_LOSS}.loss_mode"), run.setting(f"{_LOSS}.reverse_weight")
    if not run.setting("distillation.enabled"):
        return []
    if mode in (None, "reverse_kl"):
        return [f"{_LOSS}.loss_mode=mixed_kl"]
    is_mixed = mode in ("mixed_kl", "jsd") and isinstance(weight, int | float) and weight > 0
    return [f"{_LOSS}.reverse_weight={weight / 2:g}"] if is_mixed else []


def merged_stop_tokens(run: Run) -> list[str]:
    key = "distillation.merge_stop_tokens"
    return [f"{key}=true"] if run.setting("distillation.enabled") and run.setting(key) is False else []


def counted_tail(run: Run) -> list[str]:
    """`auto` would keep a resumed run's tail, so this names the bucket, which every divergence can take."""
    if run.setting(f"{_LOSS}.tail") == "renormalize":
        return [f"{_LOSS}.tail=bucket"]
    return more_forward_kl(run)


def importance_weights(run: Run) -> list[str]:
    key = "algorithm.rollout_correction"
    is_corrected = run.setting(f"{key}.rollout_is") or run.setting(f"{key}.bypass_mode")
    return [] if is_corrected else [f"{key}.rollout_is=token"]
