"""Conversations with tools, thoughts and masks, from a user's file through `prepare` and the real main_ppo."""

import json
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from tests.e2e.test_eval import run_eval
from tests.support import reference, templates
from tests.support.reference import Episode
from tests.support.runs import ACTOR, TEACHER, TINY
from tests.support.teacher_server import serve_teacher
from tests.support.templates import LANE_STOPS, TOOLS, calling, save_model_with, save_rows, turn
from tests.support.tiny_models import load_model
from verl_opd.cli.main import main

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
GIVEN, MODEL = "distillation.off_policy", "actor_rollout_ref.model"
LENGTHS = ("data.max_prompt_length=120", "data.max_response_length=100")
FINE_TUNING = ("algorithm=dr_grpo", f"{TEACHER}.model_path=null", f"{GIVEN}.share=1", f"{GIVEN}.nll_coef=1")
TOKENIZER = templates.tokenizer_with(templates.LANES)


def conversation(number):
    """As a user's file holds it; and its text under the template, with the trained parts between |."""
    call = calling(json.dumps({"a": number}))
    messages = [turn("user", f"Q{number}"), call, turn("tool", "2")]
    text = f"<start>tools:add<end><start>user<body>Q{number}<end><start>assistant"
    text += f'|<lane>call<body>[add {{"a": {number}}}]<ask>|<start>tool<body>2<end><start>assistant'
    if number % 2:
        messages += [turn("assistant", "No", weight=0), turn("user", "So?")]
        text += "<lane>final<body>No<end><start>user<body>So?<end><start>assistant"
    messages.append(turn("assistant", "The Nile", reasoning="Hm"))
    text += "|<lane>mind<body>Hm<end><start>assistant<lane>final<body>The Nile<done>"
    return {"messages": messages, "tools": TOOLS}, text


def episode_of(text):
    prompt, *parts = map(TOKENIZER.encode, text.split("|"))
    mask = [1 - number % 2 for number, part in enumerate(parts) for _ in part]
    return Episode(prompt, [token for part in parts for token in part], mask)


@pytest.fixture(scope="module")
def lanes(tmp_path_factory):
    root = tmp_path_factory.mktemp("lanes")
    rows = [conversation(number)[0] for number in range(8)]
    # Its own prompt fits, but not the conversation's.
    too_long = {
        "messages": [turn("user", "x" * 200), turn("assistant", "4"), turn("user", "Q"), turn("assistant", "4")]
    }
    (root / "chats.jsonl").write_text("\n".join(map(json.dumps, [too_long, *rows])))
    assert main(["prepare", str(root / "chats.jsonl"), str(root / "chats.parquet")]) == 0
    prepared = pq.read_table(root / "chats.parquet").to_pylist()
    prepared[0]["prompt"] = prepared[0]["prompt"][-1:]
    student, teacher = (save_model_with(root / str(seed), templates.LANES, seed, LANE_STOPS) for seed in (1, 2))
    data = save_rows(root / "data.parquet", prepared)
    launch = (f"{MODEL}.path={student}", f"{TEACHER}.model_path={teacher}", f"data.train_files={data}", *LENGTHS)
    return SimpleNamespace(student=student, teacher=teacher, launch=launch)


def summed_nll(student, row):
    """By transformers' own loss."""
    labels = [-100] * len(row.prompt) + [t if m else -100 for t, m in zip(row.response, row.mask, strict=True)]
    return student(torch.tensor([row.prompt + row.response]), labels=torch.tensor([labels])).loss * sum(row.mask)


def test_given_and_sampled_rows_read_the_same_tools_and_calls_as_their_teacher_and_the_nll_is_right(train, lanes):
    given_half = (f"{GIVEN}.share=0.5", f"{GIVEN}.nll_coef=1", "trainer.n_gpus_per_node=2")
    run = train("algorithm=opd", *lanes.launch, *given_half, f"{TEACHER}.system_prompt=Help")
    texts, rows = [conversation(number)[1] for number in range(8)], run.first_episodes
    given = [row for row in rows if row in map(episode_of, texts)]
    sampled = [row for row in rows if row not in given]
    prompts = [TOKENIZER.encode(text.rpartition("|")[0].replace("|", "")) for text in texts]
    assert len(rows) == 8 and sampled and all(row.prompt in prompts for row in sampled)
    assert {"So?" in TOKENIZER.decode(row.response) for row in given} == {True, False}, "both kinds are given"
    for row in rows:
        own = TOKENIZER.decode(row.prompt).replace("<start>user", "<start>system<body>Help<end><start>user", 1)
        row.teacher_prompt = TOKENIZER.encode(own)
    student, teacher = load_model(lanes.student), load_model(lanes.teacher)
    merged = sorted(TOKENIZER.convert_tokens_to_ids(LANE_STOPS))
    losses = [
        reference.token_losses(student, teacher, each, merged=merged, tail=tail)
        for each, tail in ((given, "bucket"), (sampled, "sampled"))
    ]
    nll, divergences = sum(summed_nll(student, row) for row in given), torch.cat(losses)
    right = reference.loss_and_gradient_norm((divergences.sum() + nll) / len(divergences), student)
    assert (run.curve("actor/loss")[0], run.curve("actor/grad_norm")[0]) == pytest.approx(right, rel=1e-4)
    assert run.curve("off_policy/nll") == pytest.approx([nll.item() / len(losses[0])], rel=1e-4)


def test_rollouts_go_on_from_the_assistants_first_words(lanes, warm, tmp_path):
    rows = [{"prompt": [turn("user", f"Q{n}"), turn("assistant", "The")], "tools": json.dumps(TOOLS)} for n in range(8)]
    data = save_rows(tmp_path / "begun.parquet", rows)
    (tmp_path / "length.py").write_text("def score(solution_str, **_):\n    return sum(map(ord, solution_str)) % 97\n")
    launch = ("algorithm=opd", *lanes.launch, f"data.train_files={data}", f"data.val_files={data}")
    launch += (f"reward.custom_reward_function.path={tmp_path}/length.py", "reward.custom_reward_function.name=score")
    launch += ("data.max_response_length=6",)
    opening = "<start>tools:add<end><start>user<body>Q{}<end><start>assistant<lane>final<body>The"
    prompts = [TOKENIZER.encode(opening.format(number)) for number in range(8)]
    metrics = run_eval(tmp_path / "run", *TINY, *launch, python=warm).metrics
    for name, folder in (("base", lanes.student), ("teacher_model", lanes.teacher)):
        model, stops = load_model(folder), TOKENIZER.convert_tokens_to_ids(LANE_STOPS)
        answers = (
            TOKENIZER.decode(reference.greedy(model, ids, 6, stops), skip_special_tokens=True) for ids in prompts
        )
        (score,) = (value for key, value in metrics[name].items() if key.startswith("val-core") and "mean@1" in key)
        assert score == pytest.approx(sum(sum(map(ord, text)) % 97 for text in answers) / 8)


def test_prepare_generate_and_training_give_one_open_thought_and_keep_which_answers_were_cut(train, tmp_path):
    model = save_model_with(tmp_path / "model", templates.RAW, 1)
    (tmp_path / "questions.txt").write_text("\n".join(f"Q{number}" for number in range(8)))
    prompts, answered, again = (str(tmp_path / f"{name}.parquet") for name in ("prompts", "answered", "again"))
    assert main(["prepare", str(tmp_path / "questions.txt"), prompts, "--template", "r1"]) == 0
    launch = (f"{MODEL}.path={model}", "data.max_prompt_length=500", "data.max_response_length=50")

    def write(request):
        is_cut = "Q3" in TOKENIZER.decode(request["prompt"])
        return (" Hm", "length") if is_cut else (" Hm </think> <answer>4</answer>", "stop")

    with serve_teacher(None, model=model, write=write) as server:
        teacher = (f"{TEACHER}.model_path={model}", f"{TEACHER}.url={server.url}")
        assert main(["generate", answered, "algorithm=opd", *launch, *teacher, f"data.train_files={prompts}"]) == 0
    assert main(["prepare", answered, again]) == 0
    launch += (*FINE_TUNING, f"{ACTOR}.loss_agg_mode=token-mean", "trainer.n_gpus_per_node=2")
    run = train(*launch, f"data.train_files=[{answered},{again}]", "data.train_batch_size=16")
    found = sorted(TOKENIZER.decode(row.prompt + row.response).partition("User: ")[2] for row in run.first_episodes)
    ending = " </think> <answer>4</answer><end>"
    assert found == sorted([f"Q{number}\nAssistant: <think> Hm{ending * (number != 3)}" for number in range(8)] * 2)
    student, rows = load_model(model), run.first_episodes
    nll = sum(summed_nll(student, row) for row in rows) / sum(sum(row.mask) for row in rows)
    right = reference.loss_and_gradient_norm(nll, student)
    assert (run.curve("off_policy/nll")[0], run.curve("actor/grad_norm")[0]) == pytest.approx(right, rel=1e-4)


def test_a_real_base_student_with_lora_learns_to_stop(train, tmp_path):
    base, instruct = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [{"prompt": [turn("user", f"What is {n} plus 1?")], "response": f"It is {n + 1}."} for n in range(8)]
    launch = (f"{MODEL}.path={base}", f"{TEACHER}.model_path={instruct}", "data.max_prompt_length=64")
    launch += (f"data.train_files={save_rows(tmp_path / 'sums.parquet', rows)}", f"{MODEL}.lora_rank=8")
    launch += (f"{GIVEN}.share=1", f"{GIVEN}.nll_coef=1", f"{ACTOR}.optim.lr=1e-3", "trainer.total_training_steps=20")
    run = train("algorithm=opd_pg", *launch)
    folder = run.folder / "global_step_20" / "actor" / "huggingface"
    tokenizer, student = AutoTokenizer.from_pretrained(folder), load_model(folder)
    text = tokenizer.apply_chat_template(
        [turn("user", "What is 20 plus 1?")], add_generation_prompt=True, tokenize=False
    )
    chances = student(torch.tensor([tokenizer.encode(text + "It is 21.")])).logits[0, -1].softmax(-1)
    stopping = chances[student.generation_config.eos_token_id].sum().item()
    print(f"It stops with a chance of {stopping:.3f}")
    assert stopping > 0.9
