"""The task of `learning.py`, which is the demo's with more held-out rows, and the one scorer of all students."""

import csv
import json
from pathlib import Path
from typing import Any

from verl_opd.demo.capitals import compute_score
from verl_opd.paths import PACKAGE

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH, LEARNING_RATE, ANSWER_TOKENS = 8, 1e-4, 14
STOP_IDS = [0, 2]  # the student's and the teacher's


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def training_rows() -> list[dict[str, Any]]:
    return _rows(PACKAGE / "demo" / "capitals_train.jsonl")


def held_out_rows() -> list[dict[str, Any]]:
    """The demo's 16, and 80 places that are less known. Like the demo's, they are model-written."""
    rows = _rows(PACKAGE / "demo" / "capitals_val.jsonl")
    with open(Path(__file__).with_name("learning_capitals.csv"), encoding="utf-8") as file:
        for place, capital in csv.reader(file):
            question = {"role": "user", "content": f"What is the capital of {place}?"}
            rows.append({"prompt": [rows[0]["prompt"][0], question], "reward_model": {"ground_truth": capital}})
    return rows


def held_out_score(model_path: Path | str) -> float:
    """Greedy, in the teacher's template."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    rows = held_out_rows()
    chats = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "eos_token_id": STOP_IDS, "pad_token_id": 0}
    answers = model.generate(**inputs, **options, use_cache=True)[:, inputs["input_ids"].shape[1] :].tolist()
    scores = [
        compute_score(
            tokenizer.decode(ids, skip_special_tokens=True),
            row["reward_model"]["ground_truth"],
            {"truncated": not set(ids) & set(STOP_IDS)},
        )
        for row, ids in zip(rows, answers, strict=True)
    ]
    return sum(scores) / len(scores)
