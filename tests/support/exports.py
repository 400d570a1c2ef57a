"""Exports a run, and uses the folder as someone would who has only transformers."""

import json
import subprocess
import sys

from tests.support import reference
from tests.support.runs import RESPONSE_LENGTH
from verl_opd.cli.main import main

_ELSEWHERE = """
import json, sys

sys.modules.update(dict.fromkeys(["verl_opd", "verl", "peft", "tests"]))  # which cannot be imported then
from transformers import AutoModelForCausalLM, AutoTokenizer

folders, prompts, length = json.loads(sys.argv[1])
answers = []
for folder in folders:
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    tokenizer = AutoTokenizer.from_pretrained(folder)
    answers.append([])
    for text in prompts:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        answers[-1].append(model.generate(ids, do_sample=False, max_new_tokens=length)[0, ids.shape[1] :].tolist())
print(json.dumps(answers))
"""


def export(run_folder, folder, *options):
    assert main(["export", str(run_folder), str(folder), *map(str, options)]) == 0
    return folder


def answers_elsewhere(folders, prompts):
    """For each folder, the greedy answers under its own template and stop tokens."""
    asked = json.dumps([list(map(str, folders)), prompts, RESPONSE_LENGTH])
    done = subprocess.run([sys.executable, "-I", "-c", _ELSEWHERE, asked], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def greedy_answers(model, prompts, stops):
    return [list(each.response) for each in reference.greedy_episodes(model, prompts, RESPONSE_LENGTH, stops)]


def assert_is_public(folder, *private):
    for file in (path for path in folder.rglob("*") if path.is_file()):
        assert not [text for text in private if str(text).encode() in file.read_bytes()], file.name


def assert_exports(run, folder, trained, untrained, prompts, stops, *options):
    """Gives the card."""
    export(run.folder, folder, *options)
    right = greedy_answers(trained, prompts, stops)
    assert answers_elsewhere([folder], prompts) == [right] and right != greedy_answers(untrained, prompts, stops)
    assert_is_public(folder, run.folder.parent, sys.prefix)
    return (folder / "README.md").read_text()
