"""What `eval` measures of a teacher's fit, in this process, against whole logits from plain transformers."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel

from tests.support import byte_models, byte_reference, fit_reference
from tests.support.configs import config_with
from tests.support.families import FAMILIES, save_family
from tests.support.reference import Episode, response_logits
from tests.support.runs import ROLLOUT, SUPPORT, TEACHER, TINY, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import (
    BASE_STOP,
    CHAT_STOP,
    VOCAB_SIZE,
    chat,
    load_adapted,
    load_model,
    make_prompts,
    make_tokenizer,
    prompt_ids,
    save_adapter,
    save_prompts,
)
from verl_opd.config.guards import guard_evaluation
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.errors import UserError
from verl_opd.integration.evaluate.answers import Answer, chosen_answers
from verl_opd.integration.evaluate.fit import FitMeter
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.rollout.teacher_prompts import Context
from verl_opd.models import reading
from verl_opd.runs.fit_table import fit_metrics
from verl_opd.runs.scores import Evaluation

MODEL, PROMPTS, HOST = "actor_rollout_ref.model", make_prompts(3, seed=4), torch.device("cpu")


def guarded(student, data, *overrides):
    launch = ("algorithm=opd", "hardware=cpu", *TINY, f"{MODEL}.path={student}", "data.train_batch_size=2")
    launch += (
        f"reward.custom_reward_function.path={SUPPORT}/run_extras.py",
        "reward.custom_reward_function.name=low_words",
    )
    config = config_with(*launch, f"data.train_files={data}", f"data.val_files={data}", *overrides)
    return guard_evaluation(config, VerlInspector())


def answer(uid, messages, episode, score, images=None):
    output = SimpleNamespace(
        prompt_ids=episode.prompt,
        response_ids=episode.response,
        response_mask=episode.mask or [1] * len(episode.response),
        multi_modal_data=images and {"images": images},
        extra_fields={},
    )
    row = {"uid": str(uid), "data_source": "a", "raw_prompt": messages, "hint": f"w9 {messages[-1]['content']}"}
    return Answer(row, [(output, Context([]))], score, {"text": "", "reward": score, "acc": score})


def measured(config, answers):
    meter = FitMeter(config, answers)

    async def each_teacher():
        return [await meter.measure(index) for index in range(len(spec_of(config).teachers))]

    evaluation = Evaluation({}, fits=asyncio.run(each_teacher()))
    by_teacher = fit_metrics(evaluation).items()
    metrics = {name: {key.removeprefix("fit/a/"): value for key, value in own.items()} for name, own in by_teacher}
    return {fit.name: fit for fit in evaluation.fits}, metrics


def assert_equal(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(reading, "_POSITIONS_AT_ONCE", 4)


@pytest.fixture(scope="module")
def sampled():
    """Four answers to each prompt, with the turns of an environment inside them."""
    draw, episodes = random.Random(0), []
    for prompt in [prompt for prompt in PROMPTS for _ in range(4)]:
        response = [*draw.choices(range(8, VOCAB_SIZE), k=draw.randint(2, 9)), draw.choice([CHAT_STOP, BASE_STOP])]
        episodes.append(Episode(prompt_ids(prompt), response, [*(draw.random() < 0.7 for _ in response[1:]), 1]))
    rewards = [1, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1, 1]
    answers = [answer(n // 4, chat(PROMPTS[n // 4]), episodes[n], rewards[n]) for n in range(12)]
    return episodes, rewards, answers


def test_candidates_of_every_kind_read_what_training_would(tiny, sampled, tmp_path):
    (episodes, rewards, answers), capped = sampled, save_family(tmp_path / "capped", "Gemma 2")
    ours, theirs = save_adapter(tmp_path / "ours", tiny.student), save_adapter(tmp_path / "theirs", tiny.teacher)
    data = save_prompts(tmp_path / "data.parquet", PROMPTS, data_source=["a"] * 3, hint=["w9"] * 3)
    config, _, cautions = guarded(
        tiny.student,
        data,
        f"{MODEL}.lora_adapter_path={ours}",
        f"{ROLLOUT}.temperature=0.7",
        f"{TEACHER}.model_path={tiny.teacher}",
        f"{TEACHER}.adapter_path={theirs}",
        *added_teacher("padded", model_path=tiny.padded_teacher, prompt_key="hint"),
        *added_teacher("other_stop", model_path=tiny.base_student),
        *added_teacher("capped", model_path=capped),
        *added_teacher("bare", placement="self"),
        *added_teacher("picky", placement="self", prompt_fn=f"{SUPPORT}/own_prompts.py:only_when_poor"),
    )
    assert "so each teacher gets every row" in cautions[0]

    fits, metrics = measured(config, answers)

    student, options = load_adapted(tiny.student, ours), {"temperature": 0.7, "merged": sorted([BASE_STOP, CHAT_STOP])}
    hinted = [
        Episode(e.prompt, e.response, e.mask, prompt_ids(f"w9 {PROMPTS[n // 4]}")) for n, e in enumerate(episodes)
    ]
    for name, teacher, read in (
        ("teacher_model", load_adapted(tiny.teacher, theirs), episodes),
        ("padded", load_model(tiny.padded_teacher), hinted),
        ("other_stop", load_model(tiny.base_student), episodes),
        ("capped", type(load_model(capped)).from_pretrained(capped, attn_implementation="eager"), episodes),
        ("bare", load_model(tiny.student), episodes),
    ):
        assert_equal(metrics[name], fit_reference.fit(student, teacher, read, rewards, **options))
    wrong = [episode for episode, reward in zip(episodes, rewards, strict=True) if not reward]
    assert_equal(metrics["picky"], fit_reference.fit(student, load_model(tiny.student), wrong, **options))
    assert fits["picky"].left_out == {"distillation.teacher_models.picky.prompt_fn gives them no prompt.": 7}


def test_a_served_teacher_is_compared_untempered_and_a_student_in_bf16_stays_close(tiny, sampled):
    episodes, rewards, answers = sampled
    with serve_model(tiny.teacher) as server:
        teacher = f"{TEACHER}.model_path={tiny.teacher}", f"{TEACHER}.url={server.url}"
        config, _, _ = guarded(tiny.student, tiny.data, *teacher, f"{ROLLOUT}.temperature=0.7")
        exact = measured(config, answers)[1]["teacher_model"]
        config.actor_rollout_ref.rollout.dtype = "bfloat16"
        rounded = measured(config, answers)[1]["teacher_model"]
    expected = fit_reference.fit(load_model(tiny.student), load_model(tiny.teacher), episodes, rewards)
    assert_equal(exact, expected)
    assert rounded != exact and rounded["topk_reverse_kl"] == pytest.approx(exact["topk_reverse_kl"], rel=0.02)


def test_a_teacher_with_another_tokenizer_gets_the_target_of_training(spellers, tmp_path):
    student, teacher = (byte_reference.Speaker(spellers[name]) for name in ("student", "teacher"))
    prompts, texts = byte_models.texts(3, seed=3), byte_models.texts(3, seed=5)
    responses = [[*student.tokenizer.encode(text), student.tokenizer.eos_token_id] for text in texts]
    data = save_prompts(tmp_path / "data.parquet", prompts, data_source=["a"] * 3)
    launch = f"{TEACHER}.model_path={spellers['teacher']}", "data.max_prompt_length=96"
    pairs = list(zip(prompts, responses, strict=True))
    answers = [answer(n, chat(text), Episode(student.prompt(text), ids), None) for n, (text, ids) in enumerate(pairs)]

    _, metrics = measured(guarded(spellers["student"], data, *launch)[0], answers)

    compared = [byte_reference.Comparison(student, teacher, *pair) for pair in pairs]
    expected = {
        "topk_reverse_kl": torch.cat([each.divergences() for each in compared]).mean().item(),
        "sampled_reverse_kl": -torch.cat([each.log_ratios() for each in compared]).mean().item(),
    }
    assert {name: metrics["teacher_model"][name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_a_broken_teacher_gives_no_figures(tiny, sampled, tmp_path):
    broken = load_model(tiny.teacher)
    broken.model.norm.weight.data.fill_(torch.nan)
    broken.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    config, _, _ = guarded(tiny.student, tiny.data, f"{TEACHER}.model_path={tmp_path}")
    with pytest.raises(UserError, match="Its output is NaN"):
        measured(config, sampled[2][:1])


def test_teachers_whose_names_route_rows_are_no_candidates(tiny, tmp_path):
    data = save_prompts(tmp_path / "data.parquet", PROMPTS, data_source=["math", "code", "code"])
    teachers = [*added_teacher("math", model_path=tiny.teacher), *added_teacher("cod", model_path=tiny.teacher)]
    with pytest.raises(Refused, match="data_source=code, and no teacher has that key"):
        guarded(tiny.student, data, *teachers)


_QUICK = ("Cohere", "OPT")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_no_family_builds_the_logits_of_a_whole_answer(family, tmp_path):
    model, ids = load_model(save_family(tmp_path, family)), torch.arange(8, 28)
    expected, widths = response_logits(model, ids[:6].tolist(), ids[6:].tolist()).log_softmax(-1), []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    assert_reads(reading.Reader(model, None, False, HOST, "auto"), ids, expected)
    assert max(widths) == 4


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_model_that_its_device_cannot_hold_is_fetched_in_parts(tiny, tmp_path, is_plain):
    """The host stands for the device, and the disk for the host."""
    adapter = save_adapter(tmp_path / "adapter", tiny.deep_teacher)
    model, ids = PeftModel.from_pretrained(load_model(tiny.deep_teacher), adapter), torch.arange(8, 28)
    expected = response_logits(model, ids[:6].tolist(), ids[6:].tolist()).log_softmax(-1)
    model = reading.spread(model, {"cpu": model.get_memory_footprint() // 2}, offload_dir=tmp_path / "disk")
    assert model.lm_head.weight.is_meta and not model.get_input_embeddings().weight.is_meta
    assert_reads(reading.Reader(model, None, is_plain, HOST, "auto"), ids, expected)


def assert_reads(reader, ids, expected):
    everything = torch.arange(expected.shape[1]).expand_as(expected)
    found = [head.score(everything[part]).log_probs for part, head in reader.heads(ids, torch.arange(6, 20), {})]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=1e-4)


def test_beyond_the_limit_every_source_keeps_several_answers_to_each_of_some_prompts():
    rows = [{"uid": str(row), "data_source": "small" if row < 4 else "large"} for row in range(500)]
    assert len(chosen_answers(rows, 2, {}, 1000)) == 1000 and not chosen_answers(rows, 2, {}, 0)
    chosen = chosen_answers(rows, 32, {"1": "0"}, 160)
    uids = {uid for uid, _ in chosen}
    assert len(chosen) == 160 and len(uids) == 20 and uids & {*"0123"} == {*"023"} and max(map(int, uids)) > 250
