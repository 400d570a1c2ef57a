"""The real actor worker on a published model, which `make test-slow` downloads. tests/e2e has the real GPT-2."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.support import reference, workers
from tests.support.ranks import on_ranks
from tests.support.runs import ACTOR
from tests.support.tiny_models import load_model, save_prompts

pytestmark = pytest.mark.slow
TEMPLATE = "'{% for message in messages %}{{ message.content }}{% endfor %}'"
TEXTS = {"The sky is": " blue, and so is the sea.", "The old song is": " about a dog.", "The plan is": " to wait"}


def learn_on_rank(student, teacher, data, rows):
    """The loss and the gradient's norm of three steps on the same rows."""
    overrides = (f"actor_rollout_ref.model.custom_chat_template={TEMPLATE}", f"{ACTOR}.optim.lr=1e-6")
    overrides += ("trainer.n_gpus_per_node=1", workers.LOSS_THAT_FALLS)
    worker = workers.build_worker(workers.guarded_config(student, teacher, data, *overrides))
    steps = (workers.take_step(worker, workers.share_of(worker, rows)) for _ in range(3))
    return [(loss, sum(float(each.norm()) ** 2 for each in gradients.values()) ** 0.5) for loss, gradients in steps]


def test_pythia_nears_a_copy_of_itself_with_noise(warm, tmp_path):
    student = snapshot_download("EleutherAI/pythia-160m", local_files_only=True, allow_patterns="config.json")
    torch.manual_seed(0)
    teacher, tokenizer = load_model(student), AutoTokenizer.from_pretrained(student)
    for weight in teacher.parameters():
        weight.data += 0.02 * weight.data.std() * torch.randn_like(weight) * (weight.dim() == 2)
    teacher.save_pretrained(tmp_path / "teacher")
    tokenizer.save_pretrained(tmp_path / "teacher")
    pairs = [list(map(tokenizer.encode, pair)) for pair in TEXTS.items()]
    rows = [reference.Episode(prompt, response, [1] * len(response)) for prompt, response in pairs]
    data = save_prompts(tmp_path / "data.parquet", [*TEXTS] * 3)
    (steps,) = on_ranks(1, warm, learn_on_rank, tmp_path, student, str(tmp_path / "teacher"), data, rows)
    assert steps[0] == pytest.approx(reference.distillation_step(load_model(student), teacher, rows), rel=0.01)
    assert steps[2][0] < steps[0][0]
