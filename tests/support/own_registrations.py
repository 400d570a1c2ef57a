"""A user's `model.external_lib`, written for stock verl: an entry in each of its three registries."""

from verl.trainer.distillation.losses import DistillationLossSettings, register_distillation_loss
from verl.trainer.ppo.core_algos import agg_loss, register_adv_est, register_policy_loss
from verl.workers.utils.padding import no_padding_2_padding


@register_distillation_loss(DistillationLossSettings(names=["own_sampled"], use_estimator=True))
def own_sampled(config, distillation_config, model_output, data):
    student = no_padding_2_padding(model_output["log_probs"], data)
    teacher = no_padding_2_padding(data["teacher_logprobs"], data).squeeze(-1)
    return (student - teacher).cosh().log(), {"distillation/own_topk": distillation_config.distillation_loss.topk}


@register_distillation_loss(DistillationLossSettings(names=["own_topk"], use_topk=True))
def own_topk(config, distillation_config, model_output, data):
    kl, mass = (no_padding_2_padding(model_output[name], data) for name in ("distillation_losses", "student_mass"))
    likeliest = no_padding_2_padding(data["teacher_logprobs"], data)[..., 0].exp()
    return likeliest * kl + (1 + no_padding_2_padding(data["teacher_ids"], data)[..., 0] % 2) * mass, {}


@register_adv_est("own_estimator")
def own_estimator(token_level_rewards, response_mask, **_):
    advantages = (token_level_rewards.sum(dim=-1, keepdim=True) - 2) * response_mask
    return advantages, advantages


@register_policy_loss("own_policy_loss")
def own_policy_loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights=None):
    loss = agg_loss(-3 * advantages * log_prob, response_mask, loss_agg_mode, **config.global_batch_info)
    return loss, {"actor/own_policy_loss_ran": 1.0}
