"""Where each objective leaves the student. p is the teacher and q the student; each aim is worked out by hand."""

import pytest
import torch

from tests.objectives.toy_training import TOPK, TOYS, VOCAB, Training, random_tables
from tests.support.runs import ACTOR, LOSS
from verl_opd import objectives

TEACHER, STUDENT, OTHER = (random_tables(seed) for seed in range(3))
TERM = "algorithm.teacher_advantage"
NOT_DIVERGENCES = {"exopd", "iw_opd", "rlsd", "sdar"}
DIVERGENCES = sorted(set(objectives.__all__) - NOT_DIVERGENCES)
TOP_KS = ["teacher_topk", "student_topk"]
VIEWS = [(support, tail) for support in TOP_KS for tail in ("bucket", "renormalize")] + [("full", "bucket")]


def direct(mode, support="teacher_topk", tail="bucket", *overrides, **more):
    chosen = f"{LOSS}.loss_mode={mode}", f"{LOSS}.support={support}", f"{LOSS}.tail={tail}"
    return Training(TEACHER, *chosen, *overrides, **more)


def compared(student, support, tail):
    """q and p, as far as the objective sees them."""
    sides = student.softmax(-1), TEACHER.softmax(-1)
    if support == "full":
        return sides
    ids = (TEACHER if support == "teacher_topk" else student).topk(TOPK).indices
    tops = [side.gather(-1, ids) for side in sides]
    if tail == "bucket":
        return [torch.cat([top, 1 - top.sum(-1, keepdim=True)], dim=-1) for top in tops]
    return [normalized(top) for top in tops]


def normalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def distance(first, second):
    """The total variation in each toy and context."""
    return (first - second).abs().sum(-1) / 2


def assert_same(first, second):
    assert distance(first, second).max() < 0.005


def assert_stays(training, student):
    assert training.pull(student).abs().max() < 1e-5


def assert_ends_at(training, aim, start=STUDENT, **steps):
    """A student at the logits `aim` stays put, and a random one arrives there on the whole vocabulary."""
    assert_stays(training, aim)
    assert distance(start.softmax(-1), aim.softmax(-1)).min() > 0.1
    assert_same(training.end_from(start, **steps).softmax(-1), aim.softmax(-1))


@pytest.mark.parametrize(("support", "tail"), VIEWS)
@pytest.mark.parametrize("mode", [mode for mode in DIVERGENCES if mode != "clipped_forward_kl"])
def test_a_divergence_arrives_on_all_that_it_compares_and_no_more(mode, support, tail):
    training, has_kink = direct(mode, support, tail), mode == "total_variation"
    if has_kink:  # at which a rounding error gets the whole slope, so the student trembles by the size of a step
        assert_same(*compared(TEACHER + 0.002 * training.pull(TEACHER), support, tail))
    else:
        assert_stays(training, TEACHER)
    rate = 4 if mode == "jsd" else 1  # near p, it is a quarter of either KL
    end = training.end_from(STUDENT, rate, long_steps=10 * (has_kink and support == "student_topk"))
    assert distance(*compared(STUDENT, support, tail)).min() > 0.1
    assert_same(*compared(end, support, tail))
    if support != "full":
        assert distance(end.softmax(-1), TEACHER.softmax(-1)).max() > 0.03


@pytest.mark.parametrize("support", TOP_KS)
@pytest.mark.parametrize("mode", ["reverse_kl", "mixed_kl"])
def test_the_sampled_tail_arrives_on_the_whole_vocabulary(mode, support):
    assert_ends_at(direct(mode, support, "sampled"), TEACHER)


def test_the_sampled_tail_arrives_on_answers_from_a_stale_sampler():
    assert_ends_at(direct("reverse_kl", "teacher_topk", "sampled", f"{ACTOR}.ppo_epochs=2", sampler=OTHER), TEACHER)


def test_the_bucket_leaves_its_inside_as_it_was():
    inside = TEACHER.topk(VOCAB - TOPK, largest=False).indices
    trained = direct("reverse_kl").end_from(STUDENT)
    end, start, teacher = (logits.gather(-1, inside).softmax(-1) for logits in (trained, STUDENT, TEACHER))
    assert_same(end, start)
    assert distance(end, teacher).mean() > 0.1


@pytest.mark.parametrize(("support", "tail"), [*((support, "sampled") for support in TOP_KS), ("full", "bucket")])
def test_merged_stop_tokens_arrive_as_one_symbol(support, tail):
    def merged(logits):
        chances = logits.softmax(-1)
        return torch.cat([chances[..., :2].sum(-1, keepdim=True), chances[..., 2:]], dim=-1)

    training = direct("reverse_kl", support, tail, teacher_stop=1)
    is_in_top_k = (merged(TEACHER).topk(TOPK).indices == 0).any(-1)
    assert is_in_top_k.any() and not is_in_top_k.all()
    assert_stays(training, TEACHER[..., [1, 0, *range(2, VOCAB)]])
    assert_same(merged(training.end_from(STUDENT)), merged(TEACHER))


@pytest.mark.parametrize(("support", "tail"), VIEWS)
def test_clipped_forward_kl_drops_the_symbols_that_it_caps(support, tail):
    """A capped term is constant. What is left is −Σ p·log q over the others, whose least gives them all the mass."""
    training = direct("clipped_forward_kl", support, tail)
    assert_stays(training, TEACHER)
    q, p = compared(training.end_from(STUDENT, long_steps=40 if support == "student_topk" else 10), support, tail)
    is_capped = p * (p / q).log() > 0.05
    assert is_capped.any(-1).all()
    assert_same(q, normalized(p * ~is_capped))


def test_clipped_forward_kl_arrives_from_where_it_caps_nothing():
    near = TEACHER + 0.1 * OTHER
    assert distance(near.softmax(-1), TEACHER.softmax(-1)).min() > 0.01
    assert_same(direct("clipped_forward_kl", "full").end_from(near).softmax(-1), TEACHER.softmax(-1))


@pytest.mark.parametrize("mode", ["k1", "kl", "k2", "mse", "k3", "low_var_kl", "abs"])
def test_verls_estimators_arrive_on_the_whole_vocabulary(mode):
    as_advantage = f"{LOSS}.use_policy_gradient={mode in ('k1', 'kl')}"
    assert_ends_at(Training(TEACHER, f"{LOSS}.loss_mode={mode}", as_advantage), TEACHER)


def test_verls_truncated_kl_stops_wherever_its_sum_is_negative():
    """Σ p·log(p/q) over the top k is 0 at p, and falls as q takes mass from the tail. The clamp hides all below 0."""

    def truncated_sum(student):
        top = TEACHER.log_softmax(-1).topk(TOPK)
        return (top.values.exp() * (top.values - student.log_softmax(-1).gather(-1, top.indices))).sum(-1)

    training = Training(TEACHER, f"{LOSS}.loss_mode=forward_kl_topk")
    in_top_k = torch.zeros_like(TEACHER).scatter(-1, TEACHER.topk(TOPK).indices, 1)
    for lead in (1e-3, 5.0):  # all but the teacher, and a student with next to no tail
        assert_stays(training, TEACHER + lead * in_top_k)
    assert_same(training.end_from(TEACHER, rate=0.01).softmax(-1), TEACHER.softmax(-1))
    end = training.end_from(STUDENT)
    assert truncated_sum(STUDENT).min() > 0 >= truncated_sum(end).max()
    assert distance(*compared(end, "teacher_topk", "bucket")).max() > 0.03


@pytest.mark.parametrize(
    "options",
    [
        [],
        [f"{TERM}.clip=0.5"],
        [f"{TERM}.discount=0.5"],
        [f"{TERM}.discount=1.0", f"{TERM}.clip=0.5"],
        ["algorithm.token_advantage.fn=iw_opd"],
    ],
    ids=lambda options: " ".join(option.split(".", 2)[-1] for option in options) or "plain",
)
def test_the_teacher_term_arrives_at_both_tokens_of_an_answer(options):
    teacher, student = random_tables(0, length=2), random_tables(1, length=2)
    assert_ends_at(Training(teacher, "algorithm=opd_pg", *options), teacher, start=student, long_steps=10)


@pytest.mark.parametrize("coef", [1.0, 2.0])
def test_rewards_tilt_the_teacher(coef):
    """The most of E[A] − coef·KL(q‖p) is at q ∝ p·exp(A / coef)."""
    training = Training(TEACHER, "algorithm=opd_grpo", f"{TERM}.coef={coef}", advantages=OTHER)
    assert_ends_at(training, TEACHER + OTHER / coef, rate=1 / coef)


@pytest.mark.parametrize("lam", [0.5, 1.25])
def test_exopd_ends_on_the_line_from_the_reference_through_the_teacher(lam):
    """Its advantage is the same for all tokens at q ∝ p^λ·r^(1−λ)."""
    function = "algorithm.token_advantage.fn=exopd", f"+algorithm.token_advantage.options.lam={lam}"
    training = Training(TEACHER, "algorithm=opd_pg", *function, reference=OTHER)
    assert_ends_at(training, lam * TEACHER + (1 - lam) * OTHER)


def test_sdar_arrives_where_rewards_are_silent():
    """It raises y by sigmoid(βd), which is the same for all tokens only at q = p."""
    function = "algorithm.token_loss.fn=sdar", "algorithm.token_loss.coef=0.1"
    assert_ends_at(
        Training(TEACHER, "algorithm=opd_grpo", f"{TERM}.enabled=false", *function), TEACHER, rate=8, long_steps=10
    )


def test_rlsd_ends_on_the_rewarded_tokens_in_the_teachers_proportions():
    """Each rewarded token has the advantage 1 − λ + λ·p/q, as long as they hold more than 1 − ε of p."""
    is_wrong = torch.zeros(TOYS, 1, VOCAB, dtype=torch.bool).scatter(-1, TEACHER.argmin(-1, keepdim=True), True)
    rlsd = "algorithm=opd_grpo", "algorithm.token_advantage.fn=rlsd"
    training, aim = Training(TEACHER, *rlsd, advantages=1 - 2.0 * is_wrong), TEACHER - 30 * is_wrong
    assert training.pull(aim)[~is_wrong].abs().max() < 1e-5
    assert_same(training.end_from(STUDENT, rate=2, long_steps=10).softmax(-1), aim.softmax(-1))
    assert_stays(Training(TEACHER, *rlsd), STUDENT)  # the teacher alone teaches nothing
