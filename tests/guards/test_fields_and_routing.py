"""What the guards make of the fields of rows, of the whole batch, and of several teachers on a row."""

import pytest

from tests.support.runs import ACTOR, LOSS, REWARD, ROLLOUT, TEACHER, added_teacher
from tests.support.tiny_models import save_prompts
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

B, WEIGHT = "+distillation.teacher_models.b", "algorithm.token_weight"
TWO = " ".join(added_teacher("b", model_path="{tied_student}"))
BOTH, GROUPS, BATCH = f"{TWO} {TEACHER}.key='*' {B}.key='*'", f"{ROLLOUT}.n=4", f"{WEIGHT}.scope=batch"
SEPARATE = f"trainer.v1.trainer_mode=separate_async {ACTOR}.ppo_mini_batch_size=4"
ANSWER = f"{TEACHER}.prompt_fn=FILE:mine {WEIGHT}.fn=null"


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    columns = {
        "level": [0, 1, 2, 1] * 2,
        "flag": [True, False] * 4,
        "word": ["1"] + ["hard"] * 7,
        "csv": ["0.5", " 3"] * 4,
        "gaps": [1.0] * 7 + [None],
    }
    columns |= {"nan": [float("nan")] * 8, "data_source": ["a"] * 5 + ["b"] * 3, "response": ["w1"] * 8}
    return save_prompts(tmp_path_factory.mktemp("columns") / "data.parquet", tiny.prompts, **columns)


@pytest.fixture
def weighted(guard, data, tmp_path):
    def run(source, overrides, reward=REWARD):
        (file := tmp_path / "mine.py").write_text(f"import torch\nmine = lambda {source}\n" * bool(source))
        named = [f"{WEIGHT}.fn={file}:mine"] * bool(source)
        return guard(f"data.train_files={data}", *reward, *named, *overrides.replace("FILE", str(file)).split())

    return run


REFUSED = [
    ("teacher_log_prob_c: 1", BOTH, "has no teacher c. The teachers are teacher_model, b."),
    ("teacher_entropy_teacher_modl: 1", "", "Did you mean teacher_entropy_teacher_model?"),
    ("mask, row_limit=3: mask", "", "put a `*` before it"),
    ("row_levl, mask: mask", "", "needs a column levl, which data.train_files lacks (it has: "),
    ("row_word, mask: mask", "", "7 row(s) of data.train_files have none: row 2 has 'hard'"),
    ("row_index, mask: mask", "", "verl has a field of that name"),
    ("row_gaps, mask: mask", "", "1 row(s) of data.train_files have none: row 8 has None"),
    ("row_nan, mask: mask", "", "row 1 has nan"),
    ("row_level, mask: mask * torch.ones(2)[row_level, None]", "", "IndexError"),
    ("entropy, mask: entropy > entropy[mask].mean()", "", f"For a statistic of the whole batch, set {BATCH}."),
    ("reward, mask: mask * (reward - reward.mean())[:, None]", "", f"set {BATCH}."),
    ("state, mask: mask", "", f"only a function of the whole batch gets. Set {BATCH}."),
    ("group, mask: mask", f"{WEIGHT}.fn=null algorithm.token_loss.fn=FILE:mine", f"Move what reads it to {WEIGHT}.fn"),
    ("teacher_dist: teacher_dist[..., 0]", BATCH, "too many to gather for a whole batch"),
    ("state, mask: state.update(f=lambda: 1) or mask", BATCH, "leaves a function in state['f'], which a checkpoint"),
    ("state, mask: state.update(x=mask.numpy()) or mask", BATCH, "leaves a ndarray in state['x']"),
    ("state, mask: mask * (state['x'] if state else state.setdefault('y', 1))", BATCH, "raises KeyError: 'x'"),
    ("mask, step: mask if step != 700 else maks", "trainer.total_training_steps=999", "at step=700, "),
    ("mask, log: log('a b', 1) or mask", "", "log needs a name"),
    ("mask, log: log('x', torch.ones(2, 2, 2)) or mask", "", "log('x') got the shape [2, 2, 2]"),
    ("mask: mask", f"{BATCH} {SEPARATE}", f"in 2 parts as they arrive. Set {ACTOR}.ppo_mini_batch_size=8"),
    ("", BATCH, f"but {WEIGHT}.fn is not set"),
    ("group_rewards, mask: mask", "", f"needs several answers to each prompt, but {ROLLOUT}.n=1"),
    ("reward, mask: mask", "distillation.horizon.start=2 distillation.horizon.steps=4", "the rewards of whole ones"),
    ("reward, mask: mask", "distillation.off_policy.share=1", "the student samples none"),
    ("student, teacher, reward: 1", f"{WEIGHT}.fn=null {LOSS}.loss_mode=FILE:mine", "and then only progress or step"),
    ("", f"{BOTH} {B}.weight=-1", "b.weight=-1 must be a number of at least 0"),
    ("", f"{TEACHER}.weight=0", "no teacher has a weight"),
    ("", f"{TWO} {TEACHER}.key=a {B}.key=c", "has prompts with data_source=b, and no teacher has that key"),
    ("", f"{TWO} {TEACHER}.key=a {B}.key='*' {B}.weight=0", "data_source=b, and no teacher with a weight above 0"),
    ("", f"{TWO} {B}.key='*'", "or for every row to '*'"),
    (
        "teacher_log_prob_b: teacher_log_prob_b",
        f"{TWO} {TEACHER}.key='*'",
        "its key b leaves out 5 of data.train_files",
    ),
    ("teacher_dist: teacher_dist[..., 0]", f"{TWO} {TEACHER}.key='*'", "Read teacher_dist_teacher_model instead"),
    ("teacher_entropy_b: teacher_entropy_b", f"{BOTH} {B}.placement=pool", "which a server cannot give"),
    ("divergence_b: divergence_b", f"{BOTH} {B}.placement=pool {B}.weight=0 {LOSS}.support=full", "a server cannot"),
    ("", f"{BOTH} {B}.loss_mode=k2", "b.loss_mode=k2 must be"),
    ("", f"{BOTH} {B}.loss_mode=jsd algorithm=opd_pg", f"{LOSS}.loss_mode=null is none"),
    ("", f"{BOTH} {B}.options.alpha=1", "has no option alpha, which distillation.teacher_models.b.options sets"),
    ("", f"{BOTH} {B}.loss_mode=skew_forward_kl {B}.options.alpha=2", "alpha=2 must lie between 0 and 1"),
    (
        "",
        f"{BOTH} actor_rollout_ref.model.external_lib=tests.support.own_registrations {LOSS}.loss_mode=own_sampled",
        "takes one teacher for a row",
    ),
    ("messages, answer: messages if answer['reward'] else 1", ANSWER, "it returned 1"),
    ("", f"{TEACHER}.prompt_fn=torch:exp", "cannot be loaded (no signature"),
    ("prompt, answer: prompt", ANSWER, "missing 1 required positional argument: 'prompt'"),
]


@pytest.mark.parametrize(("source", "overrides", "words"), REFUSED)
def test_it_is_refused_once(weighted, source, overrides, words):
    with pytest.raises(Refused) as refused:
        weighted(source, overrides)
    (refusal,) = refused.value.refusals
    assert words in refusal


@pytest.mark.parametrize(("source", "overrides"), [("reward, mask: mask", ""), ("messages, answer: messages", ANSWER)])
def test_whatever_reads_a_reward_needs_something_that_scores(weighted, source, overrides):
    with pytest.raises(Refused, match=r"without an answer or a data_source.*algorithm=opd without .*mine\.py:mine"):
        weighted(source, overrides, reward=())


PLANNED = [
    ("row_csv, mask: mask * row_csv[:, None]", "", "reads row_csv, mask"),
    ("row_flag, mask: mask & ~row_flag[:, None]", "", "reads row_flag, mask"),
    ("row_level, mask: mask * torch.ones(3)[row_level, None]", "", "tail       sampled"),
    ("reward, mask: mask * reward[:, None]", "", "objective  reverse_kl on the teacher's top 8, with a tail bucket"),
    ("reward, group, mask: mask", f"{BATCH} {GROUPS}", "once on the whole batch"),
    ("teacher_log_prob: teacher_log_prob", BATCH, "old pass   skipped"),
    ("entropy: entropy", BATCH, "old pass   runs: for the field entropy of"),
    ("entropy: entropy", f"{BATCH} {ACTOR}.ppo_epochs=2", "runs: actor_rollout_ref.actor.ppo_epochs=2 makes"),
    ("divergence, entropy: entropy", f"{BATCH} {ACTOR}.ppo_epochs=2", "runs twice"),
    ("mask: mask", f"{BATCH} trainer.v1.trainer_mode=separate_async", "once on the whole batch"),
    ("group_rewards, mask: mask * group_rewards.mean(-1)[:, None]", GROUPS, "reduce it with nanmean"),
    ("reward, mask: mask * (reward / reward.mean())[:, None]", BATCH, "in which every reward is 0"),
    ("", f"{TWO} {TEACHER}.key='*'", "of 8 training prompts: 5 with teacher_model; 3 with teacher_model and b"),
    ("", f"{TWO} {TEACHER}.key='*' {B}.key=c", "8 with teacher_model; none with b"),
    ("", f"{BOTH} {B}.weight=0.5 {B}.loss_mode=jsd", "by jsd (reverse_weight=0.5); weight 0.5; for every row"),
    ("", BOTH, "in the pass of the teacher b"),
    ("", f"{BOTH} {B}.weight=0", "run only for its metrics"),
    ("", f"{BOTH} {LOSS}.loss_mode=forward_kl {B}.loss_mode=reverse_kl", "tail       sampled"),
    ("teacher_entropy: teacher_entropy", f"{BOTH} {B}.placement=pool {B}.weight=0 {LOSS}.support=full", "its entropy"),
    ("teacher_dist: teacher_dist[..., 0]", f"{BOTH} {B}.weight=0", "reads teacher_dist"),
    ("messages, answer: answer['feedback'].x", ANSWER, "its prompt comes from"),
]


@pytest.mark.parametrize(("source", "overrides", "words"), PLANNED)
def test_the_plan_says(weighted, source, overrides, words):
    assert words in weighted(source, overrides).plan


def test_teachers_with_different_keys_share_one_seat(weighted):
    third = " ".join(added_teacher("c", model_path="{tied_student}"))
    for keys, seats in (("a b c", [0, 0, 0]), ("a * b", [1, 0, 1]), ("a b b", [0, 0, 1]), ("* * b", [0, 1, 2])):
        first, second, last = map(repr, keys.split())
        overrides = f"{TWO} {third} {TEACHER}.key={first} {B}.key={second} +distillation.teacher_models.c.key={last}"
        assert [teacher.seat for teacher in spec_of(weighted("", overrides).config).teachers] == seats
