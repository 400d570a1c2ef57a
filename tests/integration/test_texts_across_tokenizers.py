"""Where the real main_ppo leaves a student whose teacher writes a few texts, with real tokenizers on both sides."""

import functools
import itertools
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.byte_models import log_chances, save_writer, train_sentencepiece
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_model, save_prompts

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
HUB = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-360M-Instruct"}
TEXTS = ["47", "4", "1234", "a b", "a    b", "👍", "👎"]
TEACHERS, ELSEWHERE = [0.25, 0.15, 0.1, 0.05, 0.2, 0.2, 0.05], [0.05, 0.3, 0.05, 0.25, 0.05, 0.05, 0.25]
STEPS, ANSWERS, RATE = 30, 32, 1e-3


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    root, lines = tmp_path_factory.mktemp("writers"), ["a b", "a  b    a", "Say 1234 or 47"] * 20
    tokenizers = {name: AutoTokenizer.from_pretrained(path) for name, path in HUB.items()}
    tokenizers["pieces"] = train_sentencepiece(root / "trained", lines, 280)[0]

    @functools.cache
    def saved(name, is_teachers):
        """Its folder, the prompt's ids, and those of each text."""
        tokenizer = tokenizers[name]
        tokenizer.chat_template = "{{ messages[0]['content'] }}{{ '\\n' }}"
        prompt, *whole = (tokenizer.encode(f"Say\n{text}", add_special_tokens=False) for text in ("", *TEXTS))
        answers = [[*each[len(prompt) :], tokenizer.eos_token_id] for each in whole]
        folder, chances = root / f"{name}_{is_teachers}", TEACHERS if is_teachers else ELSEWHERE
        return save_writer(folder, tokenizer, prompt, answers, chances, seed=0), prompt, answers

    return saved


@pytest.mark.parametrize("starts", ["as its teacher", "elsewhere"])
@pytest.mark.parametrize(("student", "teacher"), itertools.permutations([*HUB, "pieces"], 2))
def test_the_student_ends_with_its_teachers_chances(train, writer, tmp_path, student, teacher, starts):
    folder, prompt, answers = writer(student, starts == "as its teacher")
    run = train(
        *(
            "algorithm=opd",
            f"actor_rollout_ref.model.path={folder}",
            f"{TEACHER}.model_path={writer(teacher, True)[0]}",
        ),
        f"data.train_files={save_prompts(tmp_path / 'data.parquet', ['Say'] * ANSWERS)}",
        *(f"data.train_batch_size={ANSWERS}", f"trainer.total_training_steps={STEPS}", f"{ACTOR}.optim.lr={RATE}"),
        *(f"{LOSS}.topk=64", "trainer.save_freq=1", f"{ACTOR}.checkpoint.save_contents=[hf_model]"),
    )
    saved = [folder, *(run.folder / f"global_step_{step + 1}/actor/huggingface" for step in range(STEPS))]
    with torch.no_grad():
        chances = torch.stack([log_chances(load_model(each), prompt, answers).exp() for each in saved])
    for each in saved[1:]:
        shutil.rmtree(each)
    errors = (chances - torch.tensor(TEACHERS)).abs().amax(dim=1)
    print(f"{student} from {teacher}, {starts}: first {errors[0]:.3f}, worst {errors.max():.3f}, last {errors[-1]:.3f}")
    assert errors.max() <= 0.05 if starts == "as its teacher" else errors[0] > 0.15 and errors[-1] <= 0.05
