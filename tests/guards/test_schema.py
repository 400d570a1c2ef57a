"""Our keys: where their defaults come from, what they take, and what a misspelling of one gets."""

import copy
import random
import re
import subprocess
from dataclasses import replace
from string import ascii_lowercase

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf

from tests.support.configs import config_with, leaves
from tests.support.runs import ACTOR, LOSS, ROLLOUT, TEACHER
from verl_opd.config import guards, teachers
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.schema import keys
from verl_opd.config.schema.kinds import Range, direct_keys_of, groups_of
from verl_opd.config.schema.rendering import rendered_files
from verl_opd.config.spec import spec_of
from verl_opd.config.wording import override
from verl_opd.core.comparison import SUPPORTS
from verl_opd.core.heads.kernel_choice import KERNELS
from verl_opd.teachers.placements import PLACEMENTS

FIELDS = {
    path.replace("NAME", "teacher_model") + name: field
    for path, group in groups_of(keys.Settings)
    for name, field in direct_keys_of(group).items()
}
SECOND = "distillation.teacher_models.second"


def typed_on(config, *overrides):
    """By Hydra's own parser and loader."""
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(list(overrides)), config)
    return config


def test_the_defaults_and_the_page_are_those_of_the_schema():
    for path, text in rendered_files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make keys`."


def test_the_presets_add_exactly_the_schemas_keys_with_its_defaults():
    stock, ours = config_with(), config_with("algorithm=dr_grpo")
    added = set(leaves(OmegaConf.to_container(ours))) - set(leaves(OmegaConf.to_container(stock)))
    assert {key for key in added if not re.match(r"verl_opd\.|.*agent_loop_manager", key)} == FIELDS.keys()
    for key, field in FIELDS.items():
        assert OmegaConf.select(ours, key) == field.default and field.description, key
        assert Range(field).accepts(field.default) and Range(field).accepts(Range(field).example), key


def test_the_choices_are_those_that_the_code_has():
    assert Range(FIELDS[f"{LOSS}.support"]).names == list(SUPPORTS)
    assert Range(FIELDS[f"{LOSS}.head_kernel"]).names == list(KERNELS)
    assert Range(FIELDS[f"{TEACHER}.placement"]).names == ["auto", *PLACEMENTS]


@pytest.mark.parametrize("value", [True, float("nan"), float("inf"), "3", -1, [1]])
def test_no_number_takes(value):
    numbers = [Range(field) for field in FIELDS.values() if "number" in str(Range(field))]
    assert len(numbers) > 20 and not any(each.accepts(value) for each in numbers)


def test_a_worker_finds_each_key_typed(guard):
    settings = spec_of(guard("trainer.max_reward_seconds=5", f"{TEACHER}.system_prompt=w1").config).settings
    assert settings.trainer.max_reward_seconds == 5
    assert settings.distillation.teacher_models["teacher_model"].system_prompt == "w1"


def misspelt(name, rng):
    """One letter is dropped, doubled, changed or swapped."""
    at = rng.randrange(len(name) - 1)
    start, first, second, end = name[:at], name[at], name[at + 1], name[at + 2 :]
    slips = [second, first * 2 + second, rng.choice(ascii_lowercase) + second, second + first]
    return rng.choice(
        [each for slip in slips[len(name) < 4 : 2 if len(name) < 4 else 4] if (each := start + slip + end) != name]
    )


def misspellings(key, rng):
    names = key.split(".")
    return [".".join([*names[:level], misspelt(name, rng), *names[level + 1 :]]) for level, name in enumerate(names)]


@pytest.fixture
def read_only(monkeypatch, inspector):
    """The refusals of the first phase."""
    monkeypatch.setattr(guards, "TRAINING", replace(guards.TRAINING, learn=(), decide=(), refuse=()))

    def refusals(config):
        with pytest.raises(Refused) as refused:
            apply_guards(config, inspector, launching=False)
        return refused.value.refusals

    return refusals


@pytest.mark.parametrize("key", [*FIELDS, *(key.replace(TEACHER, SECOND) for key in FIELDS if TEACHER in key)])
def test_a_misspelling_at_any_level_is_refused_and_names_the_key(key, read_only):
    wrong = misspellings(key, random.Random(key))
    launch = ["algorithm=opd", f"{TEACHER}.model_path=a", *([f"+{SECOND}.model_path=b"] if SECOND in key else [])]
    with pytest.raises(ConfigCompositionException) as without_plus:
        typed_on(config_with(*launch), *(f"{each}=1" for each in wrong))
    with_plus = read_only(typed_on(config_with(*launch), *(f"+{each}=1" for each in wrong)))
    for messages in (str(without_plus.value).splitlines(), with_plus):
        named = dict(re.match(r"(\S+) is not a key.* Did you mean (\S+)\?", each).groups() for each in messages)
        assert named == dict.fromkeys(wrong, key)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("+openenv.max_turn=3", "Did you mean openenv.max_turns?"),
        (f"+{LOSS}.suport=full", f"Did you mean {LOSS}.support?"),
        (f"+{LOSS}.alpha=1", f"is +{LOSS}.options.alpha"),
        ("+trainer.max_failed_share=0.5", "Did you mean distillation.teacher_requests.max_failed_share?"),
        ("+trainer.zzz=1", "Remove it"),
        ("+hardwre=cpu", "Did you mean hardware?"),
        ("+data.max_respone_length=4", "Did you mean data.max_response_length?"),
        (f"+{ACTOR}.optim.lrr=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("+actor_rollout_ref.ref.model.path=X", "ref.model.path is not a key, so nothing would read it. The reference"),
        (f"+{ROLLOUT}.val_kwargs.max_tokens=64", "set data.max_response_length"),
        ("+trainer.remove_previous_ckpt_in_save=true", "trainer.max_actor_ckpt_to_keep=1"),
        ("custom_reward_function.path=mine.py", "set ++reward.custom_reward_function.path=mine.py."),
        ("trainer.max_outage_seconds=${nowhere}", "cannot be resolved"),
        ("openenv.url=http://me:secret@host", "openenv.url must be a URL"),
        (f"{TEACHER}.url='http://host?key=secret'", "no password or query"),
    ],
)
def test_a_key_that_nothing_would_read_is_refused_by_name(mistake, words, read_only):
    (refusal,) = read_only(typed_on(config_with("algorithm=opd"), mistake))
    assert words in refusal and "secret" not in refusal


def test_unknown_keys_are_named_beside_the_other_problems(guard):
    with pytest.raises(Refused, match=r"(?s)3 problems.*timeout.*max_turns.*one batch is"):
        guard("+openenv.max_turn=3", "+distillation.teacher_requests.timeuot=5", "data.train_batch_size=9")


def test_keys_of_the_users_own_and_verls_undeclared_ones_are_taken(guard):
    own = "+paths.root=/a", "+data.my_option=1", "+trainer.tag=a", "trainer.project_name=${trainer.tag}"
    verls = "+trainer.wandb_proxy=http://proxy", f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=1"
    assert "verl-opd plan" in guard(*(each.replace("{", "{{").replace("}", "}}") for each in (*own, *verls))).plan


def test_a_key_of_an_added_teacher_needs_no_plus_so_that_each_remedy_can_be_pasted():
    config = typed_on(config_with("algorithm=opd"), f"+{SECOND}.model_path=b", f"{SECOND}.inference.max_model_len=9")
    assert config.distillation.teacher_models.second.inference.max_model_len == 9
    for mistake in (f"{LOSS}.options.alpha=1", "distillation.teacher_models.third.model_path=b"):
        with pytest.raises(ConfigCompositionException, match=re.escape(f"+{mistake.partition('=')[0]}=")):
            typed_on(copy.deepcopy(config), mistake)


def test_each_teacher_is_described_once(guard, monkeypatch):
    built = []
    monkeypatch.setattr(teachers, "Teacher", lambda real=teachers.Teacher, **fields: built.append(1) or real(**fields))
    guard("data.train_files={routed}", f"{TEACHER}.key=a", f"+{SECOND}.key=b", f"+{SECOND}.model_path={{teacher}}")
    assert len(built) == 2


def test_any_text_comes_through_a_shell_and_hydra_as_it_is(tmp_path):
    rng = random.Random(0)
    pieces = [*"a1 ,='\"\\$!*[]{}()#é\n\t", "${a}", "$(touch y)", "`touch y`", "\x1b[2J", "null", "007", "1e3"]
    texts = [*pieces, *("".join(rng.choices(pieces, k=rng.randint(2, 5))) for _ in range(300))]
    words = [override("+key", text) for text in texts]
    script = f"printf '%s\\0' {' '.join(words)}"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, cwd=tmp_path, check=True).stdout.decode()
    assert [typed_on(OmegaConf.create(), each).key for each in printed.split("\0")[:-1]] == texts
    assert all(word.isprintable() for word in words) and not any(tmp_path.iterdir())
