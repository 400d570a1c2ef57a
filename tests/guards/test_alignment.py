"""Which teachers are compared by bytes, what they read, and what is refused for them."""

import pytest
from transformers import AutoTokenizer

from tests.support import templates
from tests.support.byte_models import TEMPLATE, save_with, texts
from tests.support.byte_reference import Speaker, spans
from tests.support.runs import LOSS, ROLLOUT, TEACHER
from tests.support.templates import save_model_with
from tests.support.tiny_models import save_prompts
from verl_opd.chat.template import ChatTemplate
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.teachers.prompts import TeacherPromptSpec

MODEL, PROMPTS = "actor_rollout_ref.model", texts(8, seed=0)
THINKS = TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}"
TOOL_LOOP, GAME = f"{ROLLOUT}.agent.default_agent_loop=tool_agent", "openenv.app=verl_opd.demo.game:app"
OTHER_CALLS = f"{TOOL_LOOP} {MODEL}.path=<tagged> {TEACHER}.model_path=<other_calls>"
# Only the rows of b call tools, and the second teacher writes calls as the student does.
TWO_FORMATS = (
    f"{MODEL}.path=<tagged> data.train_files=<b_calls> {TEACHER}.model_path=<other_calls> "
    "+distillation.teacher_models.alike.model_path=<tagged> +distillation.teacher_models.alike"
)
REFUSED = {
    OTHER_CALLS: "nothing would train their text",
    f"{OTHER_CALLS} actor_rollout_ref.actor.use_kl_loss=true actor_rollout_ref.actor.kl_loss_coef=0": "can decay",
    f"{TWO_FORMATS}.key=a {TEACHER}.key=b": "No teacher of the rows with data_source=b writes tool calls as",
    f"{TWO_FORMATS}.key=a {TEACHER}.key=b {TOOL_LOOP} data.train_files=<b_by_default>": "rows with data_source=b",
    f"{TWO_FORMATS}.key=b {TEACHER}.key='*' +distillation.teacher_models.alike.weight=0": "No teacher writes tool",
    f"{TEACHER}.alignment=words": "must be one of auto, ids, bytes",
    f"{TEACHER}.alignment=ids": f"for the other. {TEACHER}.alignment=ids compares tokens by id, so set",
    f"{TEACHER}.model_path=<word_level>": f"the tokenizer of {TEACHER}.model_path is of the type WordLevel",
    f"{MODEL}.path=<word_level>": f"the tokenizer of {MODEL}.path is of the type WordLevel",
    f"{TEACHER}.alignment=bytes {TEACHER}.placement=self {TEACHER}.model_path=null": "is the student itself",
    f"{LOSS}.support=full": f"is compared by bytes. Set {LOSS}.support=teacher_topk",
    f"{LOSS}.support=student_topk": f"is compared by bytes. Set {LOSS}.support=teacher_topk",
    f"{LOSS}.topk=60": f"Set {LOSS}.topk=52 or less",
    f"{ROLLOUT}.agent.default_agent_loop=mine": f"and OpenEnv, but {ROLLOUT}.agent.default_agent_loop=mine",
    "data.train_files=<agents>": "have agent_name=mine",
    "data.train_files=<single> data.val_files=<agents>": "of data.val_files have agent_name=mine",
    f"{TOOL_LOOP} {ROLLOUT}.agent.agent_loop_config_path=loops.yaml": "may replace tool_agent",
    f"{TOOL_LOOP} {TEACHER}.model_path=<tagged>": "has no format for tool calls, so",
    f"{TOOL_LOOP} {MODEL}.path=<tagged> {TEACHER}.model_path=<lanes>": "would teach the student never to call",
    f"{TOOL_LOOP} {MODEL}.path=<tagged> {TEACHER}.model_path=<no_calls>": "leaves out a tool call",
    f"{GAME} {MODEL}.path=<tagged> {TEACHER}.model_path=<no_answers>": "leaves out a turn of the assistant",
    "distillation.merge_stop_tokens=false": "Set distillation.merge_stop_tokens=true",
    f"{TEACHER}.model_path=<thinker>": f"+{TEACHER}.chat_template_kwargs.enable_thinking=false",
    f"{MODEL}.path=<thinker> {TEACHER}.model_path=<student>": "Only the student's prompt ends with an open <think>",
    f"{MODEL}.path=<bare_student> {TEACHER}.model_path=<dollar>": f"cannot be lent. Set {MODEL}.custom_chat_template",
    f"{TEACHER}.model_path=<bare> {TEACHER}.chat_template=own": "has no chat template",
}
REWARDED = "reward.custom_reward_function.path=pkg://verl_opd.demo.numbers"
BY_BYTES = "on the texts that both write"
OWN_PROMPT = f"'<start>cab<end><start>{PROMPTS[0]}<end><start>'"
SAID = {
    "": OWN_PROMPT,
    f"{MODEL}.path=<bare_student>": "so it uses the teacher's",
    f"{TEACHER}.model_path=<thinker> +{TEACHER}.chat_template_kwargs.enable_thinking=false": BY_BYTES,
    f"{TEACHER}.model_path=<thinker> {TEACHER}.chat_template=student": BY_BYTES,
    f"{TEACHER}.model_path=<bare>": BY_BYTES,
    f"{TEACHER}.model_path=<sibling> {TEACHER}.alignment=bytes": "100% of the tokens are one-to-one",
    f"{TEACHER}.model_path=<sibling>": "compared   at temperature 1, on 64 ids",
    GAME: BY_BYTES,
    "data.train_files=<single>": BY_BYTES,
    TOOL_LOOP: BY_BYTES,
    f"{OTHER_CALLS} actor_rollout_ref.actor.use_kl_loss=true": "teaches when to call",
    f"{OTHER_CALLS} algorithm=opd_grpo {REWARDED}": "teaches when to call",
    f"{OTHER_CALLS} trainer.val_only=true data.val_files=<data>": "teaches when to call",
    f"{OTHER_CALLS} {TEACHER}.chat_template=student": BY_BYTES,
    f"{TWO_FORMATS}.key=b {TEACHER}.key=a": BY_BYTES,
    f"{TWO_FORMATS}.key=b {TEACHER}.key='*'": BY_BYTES,
    f"{TOOL_LOOP} {MODEL}.path=<tagged> {TEACHER}.model_path=<lanes> {TEACHER}.chat_template=student": BY_BYTES,
    # With the student's tokenizer, and so compared by ids.
    f"{TOOL_LOOP} {MODEL}.path=<tagged> {TEACHER}.model_path=<tagged_otherwise>": "teach another format of tool calls",
    # Only the rows of the teacher with the student's tokenizer have several turns.
    f"data.train_files=<agents> {TEACHER}.key=a +distillation.teacher_models.b.model_path=<sibling> "
    f"{ROLLOUT}.temperature=0.5": "at temperature 1 (as bytes are)",
}


@pytest.fixture(scope="module")
def paths(spellers, tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("alignment")

    def with_template(name, source, template):
        return save_with(root / name, AutoTokenizer.from_pretrained(spellers[source]), 0, template)

    agents = {"agent_name": ["single_turn_agent", "mine"] * 4, "data_source": ["a", "b"] * 4}
    return spellers | {
        "word_level": tiny.teacher,
        "thinker": with_template("thinker", "teacher", THINKS),
        "dollar": with_template("dollar", "teacher", "${{ 1 }}" + TEMPLATE),
        "bare": with_template("bare", "teacher", None),
        "bare_student": with_template("bare_student", "student", None),
        "data": save_prompts(root / "data.parquet", PROMPTS),
        "single": save_prompts(root / "single.parquet", PROMPTS, agent_name=["single_turn_agent", None] * 4),
        "b_by_default": save_prompts(
            root / "b_by_default.parquet", PROMPTS, **agents | {"agent_name": ["single_turn_agent", None] * 4}
        ),
        "agents": save_prompts(root / "agents.parquet", PROMPTS, **agents),
        "b_calls": save_prompts(
            root / "b_calls.parquet", PROMPTS, **agents | {"agent_name": ["single_turn_agent", "tool_agent"] * 4}
        ),
        "tagged": save_model_with(root / "tagged", templates.TAGGED_CALLS, 1),
        "tagged_otherwise": save_model_with(
            root / "tagged_otherwise", templates.OTHER_CALLS.replace("tools:", "use:"), 2
        ),
        **{
            name.lower(): save_model_with(root / name, getattr(templates, name), 2, words="other words")
            for name in ("OTHER_CALLS", "LANES", "NO_CALLS", "NO_ANSWERS")
        },
    }


@pytest.fixture
def by_bytes(guard, paths):
    def run(overrides=""):
        overrides = f"{MODEL}.path=<student> {TEACHER}.model_path=<teacher> data.train_files=<data> {overrides}"
        return guard(*overrides.replace("<", "{").replace(">", "}").format(**paths).split())

    return run


@pytest.mark.parametrize("overrides", REFUSED)
def test_refused(by_bytes, overrides):
    with pytest.raises(Refused) as refused:
        by_bytes(overrides)
    assert REFUSED[overrides] in str(refused.value)


@pytest.mark.parametrize("overrides", SAID)
def test_the_plan(by_bytes, overrides):
    plan = by_bytes(overrides).plan
    assert SAID[overrides] in plan and "stops at ids" not in plan


def test_the_plan_gives_the_share_of_one_to_one_tokens(by_bytes, paths):
    student, teacher = Speaker(paths["student"]), Speaker(paths["teacher"])
    ours, theirs = ([set(spans(each.split(text))) for text in PROMPTS] for each in (student, teacher))
    share = sum(len(a & b) for a, b in zip(ours, theirs, strict=True)) / sum(map(len, ours))
    assert f"in the first 8 prompts, {share:.0%} of the tokens are one-to-one" in by_bytes().plan and 0 < share < 1


def test_stop_tokens_go_by_name_and_never_by_the_teachers_id(by_bytes):
    """The student has <eos> at 0 and <end> at 2; the teacher <end>, which ends its turns, at 1 and <eos> at 4."""
    spec = spec_of(by_bytes().config)
    assert (spec.vocabulary.known_stop_ids, spec.vocabulary_of(0).stop_ids) == ((0, 2), (1, 4))
    assert (spec.vocabulary.size, spec.vocabulary_of(0).size) == (64, 52)


def test_in_the_students_template_a_teacher_begins_as_its_own_tokenizer_does(paths):
    pieces = AutoTokenizer.from_pretrained(paths["pieces"], add_bos_token=True)
    plain, prompt_spec = AutoTokenizer.from_pretrained(paths["student"]), TeacherPromptSpec(has_teacher_tokens=True)
    assert (
        prompt_spec.ids(pieces, ChatTemplate(plain, {}), "ab") == pieces.encode("ab")
        and pieces.encode("ab")[0] == pieces.bos_token_id
    )
    assert prompt_spec.ids(plain, ChatTemplate(pieces, {}), "<s>ab") == plain.encode("ab")
