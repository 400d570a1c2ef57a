"""The sampled tail through the training loss, with expectations taken by drawing every token once."""

import pytest
import torch
from verl.trainer.distillation.losses import DISTILLATION_LOSS_REGISTRY
from verl.utils import tensordict_utils

from tests.support import reference
from tests.support.batches import TOPK, VOCAB, DenseBatch, run_loss, training_loss
from tests.support.runs import ACTOR, LOSS, ROLLOUT
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.registries.loss_modes import per_token_divergence

SAMPLED = (f"{LOSS}.tail=sampled", f"{ACTOR}.loss_agg_mode=token-sum")
CORRECTION = "algorithm.rollout_correction"
WEIGHTS = (f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_threshold=1000")
TWO_EPOCHS, BYPASS = f"{ACTOR}.ppo_epochs=2", f"{CORRECTION}.bypass_mode=true"
ASYNC = "trainer.v1.trainer_mode=colocate_async"


class Position:
    """One position, at which row y of the batch has sampled the token y."""

    def __init__(self, *overrides, student_size=VOCAB, teacher_size=VOCAB, stops=(0,)):
        teacher = {"vocab_size": teacher_size, "stop_ids": list(stops)}
        self.loss = training_loss(*SAMPLED, *overrides, vocab_size=student_size, teacher=teacher)
        self.spec, generator = self.loss.spec, torch.Generator().manual_seed(0)
        self.student, self.teacher = (1.5 * torch.randn(n, generator=generator) for n in (student_size, teacher_size))
        self.policy = (self.student / self.spec.sampling.temperature).log_softmax(0)
        noise = 0.7 * torch.randn(2, student_size, generator=generator)
        self.stale, self.old = (self.policy + noise).log_softmax(1)

    def draws(self, given=False, **fields):
        """For each token, the loss and its gradient if that token is the answer. `fields` have an entry for each."""
        size, spec = len(self.student), self.spec
        student, teacher = (logits.repeat(size, 1, 1).requires_grad_() for logits in (self.student, self.teacher))
        columns, tokens = {name: values[:, None] for name, values in fields.items()}, torch.arange(size)[:, None]
        batch = DenseBatch([1] * size, [1] * size, torch.ones(size, 1).bool(), tokens, student, teacher, columns)
        data = batch.as_nested(spec, fields)
        data[batch_layout.GIVEN] = torch.full((size, 1), int(given))
        results = [run_loss(self.loss, batch, row) for row in tensordict_utils.chunk_tensordict(data, size)]
        self.metrics = [each[2] for each in results]
        return torch.stack([each[0] for each in results]), torch.stack([each[1].sum((0, 1)) for each in results])

    def expectation(self, sampler, **fields):
        return tuple(sampler.exp() @ each for each in self.draws(**fields))

    def exact(self, kind="reverse_kl", **options):
        student, vocabulary = self.student.clone().requires_grad_(), self.spec.vocabulary
        view = vocabulary.temperature, vocabulary.merged_ids, vocabulary.size
        q, p = (reference.symbol_probs(logits, *view) for logits in (student, self.teacher))
        value = reference.divergence(q, p, kind, **{"support": "full"} | options)
        return value.detach().float(), torch.autograd.grad(value, student)[0]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("support", ["teacher_topk", "student_topk"])
@pytest.mark.parametrize(
    ("overrides", "models"),
    [
        ((), {}),
        ((f"{LOSS}.loss_mode=jsd", f"{LOSS}.reverse_weight=1"), {}),
        ((f"{ROLLOUT}.temperature=0.7",), {}),
        ((), {"stops": (2, 3)}),
        ((), {"stops": (1, 6, 7)}),
        ((), {"student_size": VOCAB + 3}),
        ((f"{ROLLOUT}.temperature=1.3",), {"student_size": VOCAB + 3, "teacher_size": VOCAB + 1, "stops": (2,)}),
    ],
)
def test_value_and_gradient_are_those_of_the_whole_vocabularys_reverse_kl(support, overrides, models):
    position = Position(f"{LOSS}.support={support}", *overrides, **models)
    exact = position.exact()
    assert_same(position.expectation(position.policy), exact)
    logged = torch.tensor([float(each["distillation/loss"]) * len(position.metrics) for each in position.metrics])
    assert_same(position.policy.exp() @ logged, exact[0])
    assert exact[0] - position.exact(support=support, topk=TOPK)[0] > 0.005


def test_mixed_kl_has_the_whole_reverse_kl_and_the_buckets_forward_kl():
    position = Position(f"{LOSS}.loss_mode=mixed_kl", f"{LOSS}.reverse_weight=0.3")
    halves = zip(position.exact(), position.exact("forward_kl", support="teacher_topk", topk=TOPK), strict=True)
    assert_same(position.expectation(position.policy), tuple(0.3 * back + 0.7 * forth for back, forth in halves))


@pytest.mark.parametrize(
    "overrides",
    [
        (TWO_EPOCHS,),
        (f"{ACTOR}.ppo_mini_batch_size=64",),
        (BYPASS,),
        (BYPASS, *WEIGHTS),
        (ASYNC, f"{CORRECTION}.rollout_is=null"),
        (ASYNC, *WEIGHTS),
        WEIGHTS,
    ],
)
def test_a_stale_sampler_changes_nothing_and_needs_no_old_pass(overrides):
    position = Position(*overrides, stops=(2, 3))
    fields = {"rollout_log_probs": position.stale} | ({"old_log_probs": position.stale} if BYPASS in overrides else {})
    assert not position.spec.runs_old_log_prob_pass
    assert_same(position.expectation(position.stale, **fields), position.exact())


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_later_update_on_a_batch_applies_each_ratio_once(has_weights):
    position = Position(TWO_EPOCHS, *(WEIGHTS if has_weights else ["algorithm.force_on_policy_ratio=false"]))
    fields = {"rollout_log_probs": position.stale, "old_log_probs": position.old}
    if has_weights:
        fields["rollout_is_weights"] = (position.old - position.stale).exp()
    assert position.spec.runs_old_log_prob_pass
    assert_same(position.expectation(position.stale, **fields), position.exact())


def test_fresh_samples_ignore_the_samplers_rounding():
    position = Position()
    assert_same(position.draws(rollout_log_probs=position.stale), position.draws())


def test_a_given_answer_has_only_the_bucket():
    position = Position(TWO_EPOCHS, "distillation.off_policy.share=0.5")
    values, gradients = position.draws(given=True, rollout_log_probs=torch.zeros(VOCAB))
    value, gradient = position.exact(support="teacher_topk", topk=TOPK)
    assert_same((values, gradients), (value.expand(VOCAB), gradient.expand(VOCAB, -1)))


def test_a_perfect_student_gets_no_gradient_whatever_it_draws():
    position = Position(stops=(2, 3))
    position.teacher = position.student
    assert_same(position.draws(), (torch.zeros(VOCAB), torch.zeros(VOCAB, VOCAB)))


def test_impossible_tokens_and_a_sampler_of_minus_infinity_stay_finite():
    position = Position(TWO_EPOCHS)
    position.teacher[position.teacher.argmin()] = -9999
    assert position.draws(rollout_log_probs=position.policy)[0].max() < 40
    assert all(each.isfinite().all() for each in position.draws(rollout_log_probs=torch.full((VOCAB,), -torch.inf)))


def test_an_entry_that_replaces_ours_in_verls_registry_gets_the_whole_estimate(monkeypatch):
    position = Position()
    doubled = lambda *arguments: (2 * per_token_divergence(*arguments)[0], {})  # noqa: E731
    monkeypatch.setitem(DISTILLATION_LOSS_REGISTRY, "reverse_kl", doubled)
    assert_same(position.expectation(position.policy), tuple(2 * each for each in position.exact()))
