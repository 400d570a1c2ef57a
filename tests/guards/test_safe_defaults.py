"""What a launch does about settings that the user has left alone."""

import inspect
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.trainer.ppo.utils import create_rl_dataset
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils.config import omega_conf_to_dataclass

from tests.guards.test_schema import typed_on
from tests.support import tiny_models as make
from tests.support.runs import LOSS, ROLLOUT, TEACHER
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.data_rules import TAKEN_NAMES
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL = "actor_rollout_ref.model"
SECOND = "+distillation.teacher_models.second"
THINKS = make.CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}"
ON_REQUEST = make.CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"


def refusal(guard, *overrides):
    with pytest.raises(Refused) as refused:
        guard(*overrides)
    assert len(refused.value.refusals) == 1, refused.value
    return refused.value.refusals[0]


def test_every_launch_draws_the_same_validation_prompts(guard, tiny, tmp_path):
    data = make.save_prompts(tmp_path / "val.parquet", make.make_prompts(200))
    config = guard(f"data.val_files={data}", "data.val_max_samples=40", "data.shuffle=true").config
    tokenizer = AutoTokenizer.from_pretrained(tiny.student)
    config.data.filter_overlong_prompts = False
    drawn = [create_rl_dataset(data, config.data, tokenizer, None, False, 40).dataframe["prompt"][:] for _ in "ab"]
    assert drawn[0] == drawn[1] and len(drawn[0]) == 40
    assert guard("data.shuffle=true").config.data.seed is None


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ({"model_type": "gpt2"}, "resid_pdrop"),
        ({"model_type": "opt", "ffn_dim": 32}, "dropout"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
    ],
)
def test_the_student_trains_as_it_samples_unless_a_rate_is_set(guard, tmp_path, family, key):
    student = make.save_model(tmp_path, 1, **family)
    for asked in ([], [f"+{MODEL}.override_config.{key}=0.1"]):
        config = guard("algorithm=opd_pg", f"{MODEL}.path={student}", *asked).config
        hf_config = omega_conf_to_dataclass(config.actor_rollout_ref.model).hf_config
        model, ids = AutoModelForCausalLM.from_pretrained(student, config=hf_config), torch.arange(4, 20)[None]
        is_same = model.train()(ids).logits.equal(model.eval()(ids).logits)
        assert is_same == (not asked) == (not spec_of(config).runs_old_log_prob_pass)


def reading_of(guarded):
    return spec_of(guarded.config).teachers[0].prompt_spec


def test_a_teacher_reads_its_own_template_where_that_gives_other_text(guard, tmp_path):
    other, tool_loop = f"{TEACHER}.model_path={{other_template}}", f"{ROLLOUT}.multi_turn.enable=true"
    assert reading_of(guard(other)).has_teacher_template and reading_of(guard(other, tool_loop)).has_teacher_template
    assert not reading_of(guard(other, f"{TEACHER}.chat_template=student")).has_teacher_template
    alike = make.save_model(tmp_path / "alike", 1, chat_template="{# a comment #}" + make.CHAT_TEMPLATE)
    assert not reading_of(guard(f"{TEACHER}.model_path={alike}")).keys_in_use
    markers = make.save_model(tmp_path / "markers", 1, chat_template=make.CHAT_TEMPLATE.replace("<start>", "w2"))
    for launch, why in (
        ((f"{TEACHER}.model_path={markers}", tool_loop), "later turns are in the student's"),
        ((other, f"{ROLLOUT}.agent.default_agent_loop=mine"), "your agent loop"),
    ):
        guarded = guard(*launch)
        assert not reading_of(guarded).has_teacher_template and f"must read the student's, since {why}" in guarded.plan


@pytest.mark.parametrize(("thinker", "key"), [("teacher", f"{TEACHER}.model_path"), ("student", f"{MODEL}.path")])
def test_a_disagreement_on_thinking_is_refused_and_each_remedy_works(guard, tmp_path, thinker, key):
    others = {f"{TEACHER}.model_path", f"{MODEL}.path"} - {key}
    launch = [f"{key}={make.save_model(tmp_path / 'a', 1, chat_template=THINKS)}"]
    launch += [f"{others.pop()}={make.save_model(tmp_path / 'b', 1, chat_template=ON_REQUEST)}"]
    text = refusal(guard, *launch)
    assert f"Only the {thinker}'s prompt ends with an open <think>" in text
    remedies = re.findall(r"\+?distillation\S+=\w+", text)
    assert len(remedies) == 3 and all(guard(*launch, each).plan for each in remedies)


def test_a_teacher_may_be_told_to_think_alone(guard, tmp_path):
    teacher = f"{TEACHER}.model_path={make.save_model(tmp_path, 1, chat_template=ON_REQUEST)}"
    assert "<think>'" in guard(teacher, f"+{TEACHER}.chat_template_kwargs.enable_thinking=true").plan
    own = f"{TEACHER}.chat_template=own", f"+{TEACHER}.chat_template_kwargs.enable_thinkng=true"
    assert f"Did you mean {TEACHER}.chat_template_kwargs.enable_thinking?" in refusal(guard, teacher, *own)


def test_a_token_that_the_student_could_not_spell_is_refused_and_each_remedy_works(guard, tmp_path):
    student = make.save_model(tmp_path / "student", 1, vocab_size=128)
    teacher = make.save_model(tmp_path / "teacher", 2, vocab_size=128, chat_template=ON_REQUEST)
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(teacher)
    launch = f"{MODEL}.path={student}", f"{TEACHER}.model_path={teacher}"
    assert "writes <think>, which the student's tokenizer lacks" in refusal(guard, *launch)
    assert "warning" not in guard(*launch, f"{MODEL}.tokenizer_path={teacher}").plan
    assert "1 added tokens are known to only one" in guard(*launch, f"{TEACHER}.alignment=ids").plan


@pytest.mark.parametrize("column", ["responses", "output"])
def test_a_column_that_verl_would_take_for_its_own_is_refused(guard, tiny, tmp_path, column):
    data = make.save_prompts(tmp_path / "given.parquet", tiny.prompts, **{column: ["w1"] * 8})
    given = (
        "distillation.off_policy.share=1",
        f"{LOSS}.loss_mode=forward_kl",
        f"distillation.off_policy.response_key={column}",
    )
    assert f"has a column {column}, and verl would take" in refusal(guard, f"data.train_files={data}", *given)


def test_the_taken_names_are_verls():
    worker = AgentLoopWorkerTQ.__ray_actor_class__
    arguments = {
        name
        for each in (worker._run_agent_loop, worker._agent_loop_postprocess)
        for name in inspect.signature(each).parameters
    }
    output = AgentLoopOutput(
        prompt_ids=[1], response_ids=[1], response_mask=[1], response_logprobs=[0], reward_score=1, metrics={}
    )
    taken = {name for name in (*arguments, *output.as_dict()) if not name.startswith("_")}
    assert taken - {"self", "kwargs", "agent_name", "metrics"} <= set(TAKEN_NAMES)


def test_a_data_source_stays_text_in_the_suggested_override(guard, tiny, tmp_path, inspector):
    source = "x $(touch y) ${a}"
    data = make.save_prompts(tmp_path / "a.parquet", tiny.prompts, data_source=["a", source, "z\x1b[2J", "a"] * 2)
    launch = f"data.train_files={data}", f"{TEACHER}.key=a", f"{SECOND}.model_path={{teacher}}"
    with pytest.raises(Refused) as refused:
        guard(*launch)
    text = str(refused.value)
    (word,) = shlex.split(re.search(r"Add one with (.*) and its model_path", text)[1])
    assert typed_on(guard().asked, word).distillation.teacher_models.NAME.key == source and "\x1b" not in text


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [
        ((), 100),
        (("data.max_prompt_length=9", "data.train_batch_size=1", "data.val_files={data}"), 100),
        (("trainer.total_epochs=30",), 30),
    ],
)
def test_the_default_epochs_do_not_end_a_run_before_its_steps(guard, overrides, epochs):
    assert guard("trainer.total_training_steps=100", *overrides).config.trainer.total_epochs == epochs


def test_a_default_length_does_not_drop_or_cut_most_of_the_data(guard, inspector, tmp_path):
    model = make.save_model(tmp_path / "long", 1, max_position_embeddings=8192)
    prompts = ["w1"] * 8 + ["w1 " * 1100] * 9
    data = make.save_prompts(tmp_path / "long.parquet", prompts, response=["w1 " * 2100] * 17)
    launch = f"{MODEL}.path={model}", f"{TEACHER}.model_path={model}", f"data.train_files={data}"
    config = guard(*launch, "distillation.off_policy.share=1").asked
    config.data.merge_with({"max_prompt_length": 1024, "max_response_length": 2048})
    config.verl_opd.typed = []
    with pytest.raises(Refused, match=r"(?s)9 of the 17 prompts.*Most given answers") as refused:
        apply_guards(config, inspector, launching=False)
    meant = typed_on(config, *re.findall(r"set (\S+) if that is meant", str(refused.value)))
    assert "left out   9 of the 17 prompts" in apply_guards(meant, inspector, launching=False).plan


def test_checkpoints_are_not_deleted_by_a_metric_whose_direction_is_a_guess(guard):
    launch = "data.val_files={answered}", "trainer.test_freq=1", "trainer.keep_best.count=1"
    errors = "trainer.keep_best.metric=val-aux/openai/gsm8k/errors/mean@1"
    assert "trainer.keep_best.mode=min" in refusal(guard, *launch, errors)
    assert spec_of(guard(*launch, errors, "trainer.keep_best.mode=min").config).keep_best.lowest


def test_dr_grpo_needs_groups(guard):
    assert f"Set {ROLLOUT}.n=8" in refusal(guard, "algorithm=dr_grpo", f"{ROLLOUT}.n=1")
