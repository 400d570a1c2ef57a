"""Teachers that read something else than the student, SDPO among them, and their servers' outages."""

import json
from contextlib import ExitStack

import pytest

from tests.support import reference
from tests.support.run_extras import low_words
from tests.support.runs import ACTOR, REWARD, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    load_model,
    make_prompts,
    make_tokenizer,
    prompt_ids,
    save_model,
    save_prompts,
)

pytestmark = pytest.mark.e2e
THINKING_TEMPLATE = "w7 " + CHAT_TEMPLATE + "{% if enable_thinking is false %}w8 {% endif %}"
KEYS = {
    "template": {"chat_template": "own", "chat_template_kwargs.enable_thinking": "false"},
    "system": {"system_prompt": "w9", "chat_template": "student"},
    "function": {"prompt_fn": f"{SUPPORT}/own_prompts.py:with_first_other"},
}
KEYS["all"] = KEYS["system"] | KEYS["template"] | KEYS["function"]
TEACHERS = [*(f"{where}_{kind}" for where in ("near", "far") for kind in list(KEYS)[:3]), "pooled_all", "plain"]
SECRETS = {"FIRST_KEY": "secret-4711", "SECOND_KEY": "secret-0815"}


def text_of(episode):
    return make_tokenizer().decode(episode.response, skip_special_tokens=True)


def as_read_by(teacher, prompt, other):
    def does(kind):
        return teacher.endswith((kind, "all"))

    if does("function"):
        prompt += f" w3 {text_of(other)} {1 + (low_words(text_of(other)) > 0.5)}"
    text = f"{'<start> system w9 <end> ' * does('system')}<start> user {prompt} <end> <start> assistant"
    return make_tokenizer().encode(f"{'w7 ' * (not teacher.endswith('system'))}{text}{' w8' * does('template')}")


@pytest.fixture(scope="module")
def prompted(start, tiny, tmp_path_factory):
    """One server restarts during the first step, and hangs in the second."""
    root = tmp_path_factory.mktemp("prompted")
    model = save_model(root / "thinker", seed=3, chat_template=THINKING_TEMPLATE)
    data = save_prompts(root / "data.parquet", tiny.prompts * 2, data_source=TEACHERS * 2, hint=["w3"] * 16)

    def hangs_later(ids, attempt):
        return "stall" if 1 in run.steps else None

    with (
        serve_model(model, api_key=SECRETS["FIRST_KEY"], release="latest", sorts_keys=True) as steady,
        ExitStack() as up,
    ):
        options = {"kind": "sglang", "release": "latest", "api_key": SECRETS["SECOND_KEY"]}
        shaky = up.enter_context(serve_model(model, **options))
        overrides = [f"{TEACHER}.key=plain", f"{TEACHER}.model_path={model}"]
        for name in TEACHERS[:-1]:
            where, kind = name.split("_")
            server, variable = (shaky, "SECOND_KEY") if kind == "system" else (steady, "FIRST_KEY")
            place = {"far": {"url": server.url, "api_key_env": variable}, "pooled": {"placement": "pool"}}.get(
                where, {}
            )
            overrides += added_teacher(name, model_path=model, **place, **KEYS[kind])
        run = start(
            *("algorithm=opd", f"data.train_files={data}", f"{ROLLOUT}.n=2", *REWARD, *overrides),
            *("trainer.total_training_steps=2", "trainer.quiet=true", "trainer.max_outage_seconds=15"),
            "distillation.teacher_requests.retries=0",
            env=SECRETS,
        )
        run.wait_until(lambda: "verl-opd plan" in run.log)
        up.close()
        run.wait_until(lambda: "Waiting for the teacher far_system" in run.log)
        up.enter_context(serve_model(model, **options, port=shaky.server_port, misbehave=hangs_later))
        run.wait(expect_success=False)
    return run, load_model(model), steady


def test_each_teacher_matches_a_plain_recomputation(prompted, tiny):
    run, teacher, _ = prompted
    student, episodes = load_model(tiny.student), run.first_episodes
    for name, prompt in zip(TEACHERS, tiny.prompts, strict=True):
        pair = [episode for episode in episodes if episode.prompt == prompt_ids(prompt)]
        for episode, other in zip(pair, pair[::-1], strict=True):
            episode.teacher_prompt = as_read_by(name, prompt, other)
        logged = run.curve(f"teacher/{name.replace('plain', 'teacher_model')}/topk_reverse_kl")
        assert logged == pytest.approx([reference.distillation_step(student, teacher, pair)[0]], rel=1e-4), name
    assert len(episodes) == 16
    right = reference.distillation_step(student, teacher, episodes, tail="sampled")
    assert run.first_step == pytest.approx(right, rel=1e-4)


def test_a_restart_costs_no_sample_and_a_hung_server_stops_the_run_with_a_checkpoint(prompted):
    run = prompted[0]
    # The second sample is sent twice only if it comes before the first has found the server away.
    assert run.curve("training/teacher_failures") == [0] and run.curve("training/teacher_retries")[0] >= 1
    assert "verl-opd stopped: There has been no usable reply from the teacher far_system at http://" in run.log
    assert f"Step 1 is saved in {run.folder / 'global_step_1'}" in run.log


def test_no_key_goes_astray(prompted):
    run, _, steady = prompted
    assert steady.keys == {f"Bearer {SECRETS['FIRST_KEY']}"}
    assert not any(b"secret-" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())


def sdpo(tiny, folder):
    """Half of the first step's groups cannot succeed, and none of the second's."""
    prompts = make_prompts(24)
    solvable = [
        {"prompt": text, "can_be_solved": can}
        for text, can in zip(prompts, [1, 0] * 4 + [0] * 8 + [1] * 8, strict=True)
    ]
    columns = {"data_source": ["aime24"] * 24, "extra_info": solvable, "reward_model": [{"ground_truth": ""}] * 24}
    data = save_prompts(folder / "data.parquet", prompts, **columns)
    reward = (
        f"reward.custom_reward_function.path={SUPPORT}/own_prompts.py",
        "reward.custom_reward_function.name=starts_low",
    )
    overrides = (
        "recipe=sdpo",
        f"{TEACHER}.model_path=null",
        f"data.train_files={data}",
        f"data.val_files={data}",
        *reward,
    )
    sizes = (
        f"{ROLLOUT}.n=3",
        f"{ROLLOUT}.val_kwargs.n=1",
        "trainer.n_gpus_per_node=2",
    )
    return prompts, (*overrides, *sizes, "trainer.total_training_steps=3", f"{ACTOR}.optim.lr_warmup_steps=0")


@pytest.mark.slow
def test_sdpo_takes_steps_also_where_no_answer_succeeds(train, tiny, tmp_path):
    prompts, overrides = sdpo(tiny, tmp_path)
    run = train(*overrides)
    answers = [json.loads(line) for line in (run.folder / "answers.jsonl").read_text().splitlines()[:24]]
    student, taught, expected_rows = load_model(tiny.student), run.first_episodes, 0
    for prompt in prompts[:8]:
        right = [
            text for _, text in sorted((-reward, text) for its, text, reward in answers if its == prompt and reward)
        ]
        expected_rows += [0, 2, 3, 3][len(right)]
        for episode in [each for each in taught if each.prompt == prompt_ids(prompt)]:
            shown = right[1] if text_of(episode) == right[0] else right[0]
            hint = f"Here is a correct answer: {shown} Now answer the question yourself."
            episode.teacher_prompt = prompt_ids(f"{prompt} {hint}")
    assert len(taught) == expected_rows > 0
    options = {"kind": "jsd", "support": "student_topk"}
    expected = reference.distillation_step(student, load_model(tiny.student), taught, **options)
    assert run.first_step == pytest.approx(expected, rel=1e-4)
    assert run.curve("training/samples_without_teacher")[:2] == [24 - len(taught), 24]
    assert len(run.updates[0].prompts) <= len(taught) and len(run.updates[1].prompts) == 1  # of a rank's 12 rows
    assert run.curve("training/gradient_steps") == [1, 1, 2] and run.curve("critic/score/mean")[1] == 0
    assert len(run.steps[3].samples_by_prompt("val")) == 4 and run.curve("val-core/aime24/acc/mean@1")
