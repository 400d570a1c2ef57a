"""Exports in the real vLLM, and of a model that sees. No training is needed for that."""

import json
import shutil
import urllib.request

import pytest
import torch
import transformers

from tests.stack.test_vision import picture, save_vision_model
from tests.support.exports import assert_is_public, greedy_answers
from tests.support.runs import RESPONSE_LENGTH
from tests.support.saved_runs import SavedRun, edit_json
from tests.support.tiny_models import CHAT_STOP, CHAT_TEMPLATE, chat, load_adapted, save_adapter
from tests.support.vllm_server import serve_vllm

pytestmark = pytest.mark.stack


def test_vllm_gives_the_checkpoints_answers_with_its_template_and_stop_tokens(tiny, tmp_path):
    run = SavedRun(tmp_path, tiny.tied_student, "+data.apply_chat_template_kwargs.speaker=assistant")
    saved = run.save(1, weights=False)
    (saved / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("<start> assistant", "<start> {{ speaker }}"))
    trained = load_adapted(tiny.tied_student, save_adapter(saved / "adapter", tiny.tied_student))
    stops = [CHAT_STOP, greedy_answers(trained, tiny.prompts, [CHAT_STOP])[0][3]]
    edit_json(saved / "generation_config.json", eos_token_id=stops, _from_model_config=False)
    run.export()
    answers = []
    with serve_vllm(run.out) as url:
        for prompt in tiny.prompts:
            body = {"messages": chat(prompt), "temperature": 0, "max_tokens": RESPONSE_LENGTH, "return_token_ids": True}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                answers.append(json.load(reply)["choices"][0]["token_ids"])
    assert answers == greedy_answers(trained, tiny.prompts, stops) and len(answers[0]) <= 4


def test_a_vision_model_keeps_its_processor(tmp_path):
    base = save_vision_model(tmp_path / "base", seed=1, max_pixels=6272)
    run = SavedRun(tmp_path, base)
    saved = run.save(1, weights=False)
    shutil.copytree(save_vision_model(tmp_path / "trained", seed=2, max_pixels=6272), saved, dirs_exist_ok=True)
    run.export()
    logits = []
    for folder in (saved, run.out):
        content = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "what"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(chat(content), **options)
        logits.append(transformers.AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits)
    assert torch.equal(*logits) and "pipeline_tag: image-text-to-text" in run.card
    assert_is_public(run.out, tmp_path)
