"""A user's own file: a function for each slot, which between them read every field."""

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
