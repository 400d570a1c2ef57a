"""Stop-token merging, padded vocabularies and supports, on both kinds of head, against float64."""

import pytest
import torch

from tests.support import reference
from verl_opd.core import comparison
from verl_opd.core.comparison import SUPPORTS, DivergenceChoice, SamplingSpec, TeacherStates, compare
from verl_opd.core.divergences import DIVERGENCES, named_divergence, reverse_kl
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.symbols import SharedVocabulary, from_server, top_symbols

STOPS, TOPK, SHARED = (1, 4, 9), 5, 20
HEADS = {"logit_free": LinearHead, "logits": lambda hidden, weight: LogitsHead(hidden @ weight.T)}


def models(seed, student_vocab=SHARED, teacher_vocab=SHARED):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((24, 6), (student_vocab, 6), (24, 9), (teacher_vocab, 9))
    tensors = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    return *tensors, torch.arange(24) % SHARED


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("support", SUPPORTS)
@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(
    ("merge", "tail", "vocabs"),
    [(True, "bucket", (20, 26)), (True, "renormalize", (23, 20)), (False, "bucket", (20, 20))],
)
def test_values_and_gradients(head, support, kind, merge, tail, vocabs):
    hidden, weight, their_hidden, their_weight, sampled = models(len(kind), *vocabs)
    vocabulary, merged = SharedVocabulary(SHARED, STOPS, merge, temperature=0.8), STOPS if merge else ()
    teacher = top_symbols(head(their_hidden, their_weight), TOPK, sampled, vocabulary)
    choice, states = (
        DivergenceChoice(named_divergence(kind, 0.3), support, tail),
        TeacherStates(their_hidden, their_weight),
    )
    got = compare(head(hidden, weight), sampled, teacher, SamplingSpec(0.8, len(weight)), vocabulary, choice, states)

    logits = hidden.double() @ weight.double().T
    q = reference.symbol_probs(logits, 0.8, merged, SHARED)
    p = reference.symbol_probs(their_hidden @ their_weight.T, 0.8, merged, SHARED).detach()
    symbols = torch.tensor([STOPS[0] if token in merged else token for token in sampled.tolist()])[:, None]
    sampling = (logits / 0.8).log_softmax(1)
    expected = {
        "divergence": reference.divergence(q, p, kind, support=support, topk=TOPK, tail=tail, weight=0.3),
        "symbol_log_probs": q.gather(1, symbols)[:, 0].log(),
        "log_probs": sampling.gather(1, sampled[:, None])[:, 0],
        "entropy": -(sampling.exp() * sampling).sum(1),
    }
    for name, right in expected.items():
        torch.testing.assert_close(got[name].double(), right, atol=2e-5, rtol=1e-5)
        gradients = (
            torch.autograd.grad(value.mean(), (hidden, weight), retain_graph=True) for value in (got[name], right)
        )
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert torch.autograd.grad(got["divergence"].sum(), (their_hidden, their_weight), allow_unused=True) == (None, None)
    torch.testing.assert_close(teacher.sampled.double(), p.gather(1, symbols)[:, 0].log(), atol=2e-5, rtol=1e-5)
    top = p.topk(TOPK).indices
    torch.testing.assert_close(got["student_mass"].double(), q.gather(1, top).sum(1), atol=1e-5, rtol=0)
    torch.testing.assert_close(got["teacher_mass"].double(), p.gather(1, top).sum(1), atol=1e-5, rtol=0)
    if not merge:
        overlap = (top[:, :, None] == q.topk(TOPK).indices[:, None]).any(2).float().mean(1)
        torch.testing.assert_close(got["overlap_ratio"], overlap)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_bf16_student_equal_to_its_teacher_gives_zero(head, temperature):
    hidden, weight, _, _, sampled = (x.bfloat16() if x.is_floating_point() else x for x in models(0))
    vocabulary = SharedVocabulary(SHARED, STOPS, True, temperature)
    teacher = top_symbols(head(hidden, weight), TOPK, sampled, vocabulary)
    got = compare(
        head(hidden, weight),
        sampled,
        teacher,
        SamplingSpec(temperature, SHARED),
        vocabulary,
        DivergenceChoice(reverse_kl),
    )
    assert got["divergence"].abs().max() < 1e-6 and (got["symbol_log_probs"] - teacher.sampled).abs().max() < 1e-5


def test_a_servers_reply_merges_the_stops_that_it_shows_and_drops_ids_that_the_student_lacks():
    top_ids = torch.tensor([[4, 7, 1], [25, 7, 3], [4, 7, 3]])
    top_probs, sampled = torch.tensor([[0.4, 0.3, 0.2]] * 3), torch.tensor([1, 7, 9])
    scores = from_server(
        top_ids, top_probs.log(), sampled, torch.tensor([0.2, 0.3, 0.05]).log(), SharedVocabulary(SHARED, STOPS, True)
    )
    assert scores.ids.tolist() == [[1, 7, -1], [7, 3, -1], [1, 7, 3]]
    expected = torch.tensor([[0.6, 0.3, 0, 0.1], [0.3, 0.2, 0, 0.5], [0.4, 0.3, 0.2, 0.1]])
    torch.testing.assert_close(scores.with_tail().exp(), expected)
    torch.testing.assert_close(scores.sampled.exp(), torch.tensor([0.6, 0.3, 0.45]))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_servers_reply_equals_sums_over_its_tokens(seed, merge):
    generator = torch.Generator().manual_seed(seed)
    probs = torch.randn(40, SHARED + 4, generator=generator).softmax(1)
    top, sampled = probs.topk(6), torch.randint(SHARED + 4, (40,), generator=generator)
    vocabulary = SharedVocabulary(SHARED, STOPS, merge)
    scores = from_server(top.indices, top.values.log(), sampled, probs[range(40), sampled].log(), vocabulary)
    for row, (ids, drawn) in enumerate(zip(top.indices.tolist(), sampled.tolist(), strict=True)):
        symbol = {token: STOPS[0] if merge and token in STOPS else token for token in range(SHARED)}
        masses, seen = {}, {*ids, drawn}
        for token in filter(symbol.__contains__, ids):
            masses[symbol[token]] = masses.get(symbol[token], 0) + float(probs[row, token])
        got = dict(zip(scores.ids[row].tolist(), scores.log_probs[row].exp().tolist(), strict=True))
        assert got.pop(-1, 0) == 0 and got == pytest.approx(masses, abs=1e-6)
        alike = [token for token in seen if drawn in symbol and symbol.get(token) == symbol[drawn]]
        right = [1 - sum(masses.values()), *(float(probs[row, its].sum()) for its in (alike, list(seen & set(STOPS))))]
        assert [float(each[row].exp()) for each in (scores.tail, scores.sampled, scores.stop)] == pytest.approx(
            right, abs=1e-6
        )


def test_a_sampled_id_that_the_teacher_lacks_is_flagged_and_keeps_its_gradient():
    hidden, weight, their_hidden, their_weight, _ = models(0, student_vocab=23)
    sampled, vocabulary = torch.full((24,), 22), SharedVocabulary(SHARED, STOPS, True)
    teacher = top_symbols(LinearHead(their_hidden, their_weight), TOPK, sampled, vocabulary)
    got = compare(LinearHead(hidden, weight), sampled, teacher, SamplingSpec(1.0, 23), vocabulary)
    assert got["clamped"].all() and got["symbol_log_probs"].requires_grad
    torch.testing.assert_close(got["symbol_log_probs"], (hidden @ weight.T).log_softmax(1)[:, 22])


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("support", ["teacher_topk", "student_topk"])
@pytest.mark.parametrize("sizes", [(SHARED, SHARED + 1), (SHARED + 1, SHARED), (SHARED + 5, SHARED)])
def test_a_stop_that_only_one_model_has_counts_as_stopping(head, support, sizes):
    """The ids before it count in that model's tail, and those after it not at all."""
    hidden, weight, their_hidden, their_weight, sampled = models(3, *sizes)
    new_stop = min(max(sizes) - 1, SHARED + 2)
    sampled[0] = new_stop if sizes[0] > SHARED else 1
    ours, theirs = (SharedVocabulary(SHARED, (1, new_stop), True, model_size=size) for size in sizes)
    teacher = top_symbols(head(their_hidden, their_weight), TOPK, sampled, theirs)
    choice, states = DivergenceChoice(reverse_kl, support), TeacherStates(their_hidden, their_weight, theirs)
    got = compare(head(hidden, weight), sampled, teacher, SamplingSpec(1.0, sizes[0]), ours, choice, states)

    def shared_probs(logits):
        probs = logits.double()[:, : new_stop + 1].softmax(1)
        return probs[:, :SHARED] + torch.eye(SHARED)[1] * probs[:, new_stop:].sum(1, keepdim=True)

    q, p = shared_probs(hidden @ weight.T), shared_probs(their_hidden @ their_weight.T).detach()
    top = (p if support == "teacher_topk" else q).topk(TOPK).indices
    q_top, p_top = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, keepdim=True)], 1) for x in (q, p))
    expected = reference.kl(q_top, p_top)
    assert torch.allclose(got["divergence"].double(), expected, rtol=1e-3, atol=1e-4)
    assert (got["symbol_log_probs"][0].exp().item(), teacher.sampled[0].exp().item()) == pytest.approx(
        (q[0, 1].item(), p[0, 1].item()), rel=1e-4
    )
    gradients = (torch.autograd.grad(values.sum(), weight)[0] for values in (got["divergence"], expected))
    assert torch.allclose(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("positions", [998, 1000, 1001])
def test_overlap_at_many_logits_is_estimated_on_a_sample(head, positions, monkeypatch):
    """Agreement with the teacher fades along the positions, so a sample from one end would show."""
    monkeypatch.setattr(comparison, "_RANKED_LOGITS", 4500)
    torch.manual_seed(0)
    theirs, weight = torch.randn(positions, 6), torch.randn(SHARED, 6)
    ours = theirs + torch.linspace(0, 2, positions)[:, None] * torch.randn(positions, 6)
    sampled, vocabulary = torch.zeros(positions, dtype=torch.long), SharedVocabulary(SHARED, STOPS, False)
    teacher = top_symbols(head(theirs, weight), TOPK, sampled, vocabulary)
    got = compare(head(ours, weight), sampled, teacher, SamplingSpec(1.0, SHARED), vocabulary)["overlap_ratio"]
    tops = [(hidden @ weight.T).topk(TOPK).indices for hidden in (theirs, ours)]
    exact = (tops[0][:, :, None] == tops[1][:, None]).any(2).float().mean(1)
    assert got.shape == exact.shape and not torch.equal(got, exact)
    torch.testing.assert_close(got[:995], exact[2:995:5].repeat_interleave(5))
    assert got.mean().item() == pytest.approx(exact.mean().item(), abs=0.03)


def test_a_teacher_reads_its_own_stop_for_one_that_it_lacks():
    vocabulary = SharedVocabulary(SHARED, (4, 22), True, model_size=SHARED)
    assert vocabulary.readable(torch.tensor([7, 22, 21])).tolist() == [7, 4, 0]
