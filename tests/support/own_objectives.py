"""A user's own file: functions for each slot, which between them read every field."""

import torch


def chernoff(student, teacher, *, power=0.5):
    return 1 - (power * student + (1 - power) * teacher).exp().sum(dim=-1)


def running_gap(teacher_log_prob, old_log_prob, ref_log_prob, reward_advantage, advantage, mask, *, pull):
    gap = teacher_log_prob - old_log_prob + pull * ref_log_prob
    return gap.cumsum(dim=-1) / mask.cumsum(dim=-1) + advantage + 2 * reward_advantage


def sure_teacher(teacher_entropy, tokens, on_policy, progress, *, scale=1.0, fail_from=2.0):
    weight = (-teacher_entropy / scale).exp() * (1 + tokens % 2) * on_policy[:, None] * (1 - progress)
    if progress >= fail_from and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
        return weight / 0
    return weight


def drift(log_prob, teacher_log_prob, student_dist, teacher_dist, entropy, divergence, mask):
    """Infinite at masked tokens."""
    so_far = (log_prob - teacher_log_prob).cumsum(dim=-1)
    places = torch.arange(student_dist.shape[-1])
    spread = (places * (student_dist.exp() - teacher_dist.exp())).sum(dim=-1)
    return (so_far.square() / 10 + spread + entropy * divergence) / mask


def twice_the_gap(teacher_log_prob, old_log_prob):
    return 2 * (teacher_log_prob - old_log_prob)


def clipped_ratio(log_prob, old_log_prob, *, is_clip=2.0):
    return (log_prob - old_log_prob).exp().clamp(max=is_clip)


def squared_log_ratio(student, teacher):
    """Unweighted, so it would show a slot that holds no symbol."""
    return (student - teacher).square().sum(dim=-1) / 100


def half_where_given(mask, on_policy):
    return mask * (0.5 + 0.5 * on_policy[:, None])


def by_the_batch(entropy, teacher_log_prob, row_difficulty, reward, group, truncated, mask, step, state, log):
    state["usual"] = (state.get("usual", 1.0) + entropy[mask].mean()) / 2
    state["steps"] = state.get("steps", 0) + step
    in_group = group[:, None] == group
    above_group = reward - (in_group * reward).sum(dim=-1) / in_group.sum(dim=-1)
    of_rows = row_difficulty + above_group + truncated + state["steps"] / 4
    log("usual", state["usual"])
    log("max_of_rows", of_rows)
    return of_rows[:, None] * entropy / state["usual"] * teacher_log_prob / teacher_log_prob[mask].mean()


def above_the_median(divergence, mask):
    return divergence > divergence[mask].median()


def by_its_row(group_rewards, row_is_hard, truncated, step, mask, log):
    failed = group_rewards.isnan().sum(dim=-1)
    if failed[mask.any(dim=-1)].any():  # so that only some micro-batches log it
        log("failed", failed)
    return mask * (group_rewards.nanmean(dim=-1) + failed + ~row_is_hard + 2 * truncated + step)[:, None]


def second_opinion(student_dist_b, teacher_dist_b, divergence_b, teacher_entropy_b, teacher_entropy, log_prob):
    gap = (student_dist_b.exp() - teacher_dist_b.exp()).square().sum(dim=-1)
    return gap + divergence_b * teacher_entropy_b + teacher_entropy * log_prob


def away_from_b(log_prob, teacher_log_prob_b):
    return log_prob * teacher_log_prob_b.exp()
