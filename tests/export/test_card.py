"""The card tells the truth, keeps users' text as text, and gives nothing private away."""

import json
import random
import subprocess

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from omegaconf import OmegaConf

from tests.support.exports import assert_is_public
from tests.support.runs import ACTOR, LOSS, TEACHER, added_teacher
from tests.support.saved_runs import SavedRun, edit_json
from verl_opd.config.changes import settings_of
from verl_opd.config.wording import override
from verl_opd.errors import UserError, printable
from verl_opd.export.card import code
from verl_opd.export.privacy import Privacy
from verl_opd.integration.launch.composing import compose

MARKDOWN = MarkdownIt("commonmark").enable("table")
MARKUP = "a'b\" ```\n---\n# title <img src=x> [link](x) $(touch ran) `touch ran` ${oc.env:HOME} | \\ \x1b[2J é"


def words_of(line, folder):
    """As bash reads them."""
    done = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, cwd=folder, check=True)
    return done.stdout.decode().split("\0")[:-1]


def commands_in(card, folder):
    return [words_of(token.content, folder) for token in MARKDOWN.parse(card) if token.type == "fence"]


def test_the_command_gives_the_runs_config_again_and_text_stays_text(tiny, tmp_path):
    typed = [
        *("recipe=qwen3_1p7b_grpo", "model_engine=megatron", "actor_rollout_ref.model.path=org/student"),
        *("data.train_files=[a.parquet,'b c.parquet']", "data.val_files=val.parquet", f"{TEACHER}.key=math"),
        *added_teacher("second", model_path="org/second", key="code", weight=0.5),
        *(f"+{LOSS}.options.mode=soft", "+data.apply_chat_template_kwargs.enable_thinking=false"),
        *words_of(
            f"{override(f'{TEACHER}.system_prompt', MARKUP)} {override('trainer.experiment_name', '1e5')}", tmp_path
        ),
    ]
    run = SavedRun(tmp_path, tiny.student, asked=compose(typed))
    run.save(1, {"val-core/<b>`x`\n# y/acc/mean@1": 0.5})
    run.out = tmp_path / "<b>*name*"
    run.export()

    (command,) = commands_in(run.card, tmp_path)
    assert command[:4] == ["python", "-m", "verl.trainer.main_ppo", "algorithm=opd_grpo"]
    again, asked = (
        dict(settings_of(OmegaConf.to_container(compose(each), resolve=True))) for each in (command[3:], typed)
    )
    assert {key for key in again | asked if again.get(key) != asked.get(key)} == {"verl_opd.typed"}
    card = ModelCard(run.card)
    assert card.data.base_model == "org/student" and not (tmp_path / "ran").exists() and "\x1b" not in run.card
    tokens = MARKDOWN.parse(card.text)
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "code_inline"}
    assert sum(token.type == "heading_open" for token in tokens) == 7
    assert "`second`: `org/second`, key `code`, weight `0.5`" in run.card and "`enable_thinking=false`" in run.card


def test_any_text_is_one_span_of_code():
    generator = random.Random(0)
    for _ in range(300):
        text = "x".join("".join(generator.choices("`` \n\\*<>[]|&#", k=generator.randint(0, 5))) for _ in range(2))
        (span,) = MARKDOWN.parseInline(code(text))[0].children
        assert (span.type, span.content) == ("code_inline", printable(text))


@pytest.mark.slow
def test_a_resume_with_other_settings_is_told_and_a_later_one_is_not(tiny, tmp_path):
    run = SavedRun(tmp_path, tiny.student, f"{ACTOR}.optim.lr=0.1")
    run.launch(1)  # as after a requeue
    run.launch(2, f"{ACTOR}.optim.lr=0.7")  # no step of this one was kept
    run.launch(2, f"{ACTOR}.optim.lr=0.2", f"{TEACHER}.model_path=org/second")
    run.save(4)
    run.launch(4, f"{ACTOR}.optim.lr=0.3", f"{TEACHER}.model_path=org/third", f"{LOSS}.topk=5")
    run.export()
    now, before = commands_in(run.card, tmp_path)
    assert {f"{ACTOR}.optim.lr=0.2", f"{TEACHER}.model_path=org/second"} <= set(now)
    assert set(before) == {f"{ACTOR}.optim.lr=0.1", f"{TEACHER}.model_path=org/teacher"}
    assert "Up to step 2," in run.card and "third" not in run.card and "topk=5" not in run.card
    (run.folder / "config.yaml").write_text("{")
    run.export()
    assert set(now) <= set(commands_in(run.card, tmp_path)[0])


def test_no_file_has_a_key_an_address_or_a_local_path(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "SECRET-of-the-environment")
    home, model = "/home/SECRET user", "actor_rollout_ref.model"
    overrides = [
        *(f"{TEACHER}.url=http://me:SECRET@localhost:1/v1?key=SECRET", f"{TEACHER}.served_model_name={home}/qwen"),
        f"{TEACHER}.model_path={home}/.cache/hub/models--Qwen--Qwen3-4B/snapshots/0a1b",
        f"{TEACHER}.system_prompt=Read {home}/notes, ~/SECRET and https://localhost/SECRET with hf_{'SECRET' * 6}",
        *(f"{TEACHER}.prompt_fn={home}/hints.py:hint", f"{TEACHER}.adapter_path={home}/run/global_step_3/actor"),
        *(f"data.train_files=[{home}/a.parquet,SECRET/b.parquet,s3://SECRET/c]", f"data.val_files={home}/v.parquet"),
        *("+reward.custom_reward_function.reward_kwargs.pw=SECRET", f"+{LOSS}.options.judge_key=SECRET"),
        *("+ray_kwargs.ray_init.runtime_env.env_vars.ANY=SECRET", f"trainer.default_local_dir={home}/run"),
        *(f"+{model}.override_config.judge_token=SECRET", "trainer.experiment_name=${oc.env:JUDGE_API_KEY}"),
        *("trainer.keep_best.count=1", f"trainer.keep_best.metric=val-core/{home}/math/acc/mean@1"),
        f"+algorithm.token_weight.options.{home}/math=2",
        f"+data.apply_chat_template_kwargs.role={home}/role.txt",
    ]
    run = SavedRun(tmp_path, tiny.student, *overrides)
    saved = run.save(1, {f"val-core/{home}/math/acc/mean@1": 0.5})
    edit_json(saved / "config.json", _name_or_path=home, judge_token="SECRET", part={"tower": f"{home}/clip"})
    edit_json(saved / "tokenizer_config.json", name_or_path=home, vocab_file=f"{home}/vocab.json", token="SECRET")
    processor = {"boi_token": "/a/b", "image_processor": {"cache_dir": home, "size": 3}}
    (saved / "processor_config.json").write_text(json.dumps(processor))
    said = run.export()
    assert_is_public(run.out, "SECRET", "localhost", "/home", tmp_path, tiny.student)
    assert "option role holds a key or a local path" in said
    assert json.loads((run.out / "processor_config.json").read_text()) == processor | {"image_processor": {"size": 3}}
    for kept in ("`Qwen/Qwen3-4B`", "`hints.py:hint`", "`a.parquet`", "`val-core/math/acc/mean@1`", "`run-step-3`"):
        assert kept in run.card

    (saved / "chat_template.jinja").write_text(f"{{# from {home}/t.jinja #}}")
    with pytest.raises(UserError, match=r"chat_template\.jinja holds the local path"):
        run.export()
    assert not run.out.exists()


@pytest.mark.parametrize("text", ["</think> a/b/c /no_think", "Give 1/2 as \\frac{1}{2}/3, and/or 0.5 / 2"])
def test_ordinary_slashes_stay(text):
    assert Privacy([], []).text(text) == text
