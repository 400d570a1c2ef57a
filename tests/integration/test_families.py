"""Every family as student and as teacher, at default settings, in the real worker on two ranks."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import echo_model, reference, workers  # noqa: F401  (registers the architecture)
from tests.support.families import FAMILIES, save_family
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR
from tests.support.tiny_models import load_model, save_model
from verl_opd.integration.transformers_rollout.decoding import Request, decode, decode_without_cache, decodes_exactly
from verl_opd.integration.transformers_rollout.sampling import Sampling
from verl_opd.models.skeleton import build_skeleton
from verl_opd.models.trial import try_model

MADE_UP = "made up"
NAMES = [*FAMILIES, MADE_UP]
LIBRARY = "actor_rollout_ref.model.external_lib=tests.support.echo_model"
# The student meets the next family as its teacher, so packed and padded models also meet each other.
TEACHER_OF = dict(zip(NAMES, [*NAMES[1:], NAMES[0]], strict=True))


def episodes():
    return workers.random_episodes(((3, 9), (6, 2), (2, 5), (9, 7), (4, 7), (7, 8), (2, 2), (3, 1)))


def compute_on_rank(names, folders, data_file, root):
    results = {}
    for name in names:
        config = from_first_rank(
            workers.guarded_config,
            folders[name],
            folders[TEACHER_OF[name]],
            data_file,
            LIBRARY,
            f"{ACTOR}.optim.lr=1e-3",
            workers.LOSS_THAT_FALLS,
        )
        worker = workers.build_worker(config)
        loss, gradients = workers.take_step(worker, workers.share_of(worker, episodes()))
        worker.save_checkpoint(f"{root}/{name}")
        results[name] = loss, gradients, workers.take_step(worker, workers.share_of(worker, episodes()))[0]
    return results


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    folders = {name: save_family(root / str(seed), name, seed) for seed, name in enumerate(FAMILIES)}
    return folders | {MADE_UP: save_model(root / "echo", seed=99, model_type="echo")}


@pytest.fixture(scope="module")
def results(request, warm, folders, tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    return root, on_two_ranks(warm, compute_on_rank, root, selected_cases(request), folders, tiny.data, root)[0]


@pytest.mark.parametrize("name", NAMES)
def test_loss_and_gradient_equal_those_of_unpacked_samples(results, folders, name):
    student, teacher = load_model(folders[name]), load_model(folders[TEACHER_OF[name]])
    expected_loss, expected_norm = reference.distillation_step(student, teacher, episodes())
    loss, gradients, _ = results[1][name]
    pairs = [(gradients[key], weight.grad) for key, weight in student.named_parameters()]
    error = torch.cat([(ours - theirs).flatten() for ours, theirs in pairs]).norm() / expected_norm
    print(f"loss {abs(loss / expected_loss - 1):.1e}, gradient {error:.1e}")
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert error < 1e-4  # and so is that of its norm


@pytest.mark.parametrize("name", NAMES)
def test_the_export_is_the_trained_student(results, folders, name):
    exported = AutoModelForCausalLM.from_pretrained(results[0] / name / "huggingface", attn_implementation="eager")
    before, _, after = results[1][name]
    loss, _ = reference.distillation_step(exported, load_model(folders[TEACHER_OF[name]]), episodes())
    assert loss == pytest.approx(after, rel=1e-4) and after < 0.999 * before


@pytest.mark.parametrize("name", NAMES)
def test_transformers_rollouts_are_the_models_own(folders, name):
    model = load_model(folders[name]).eval()
    prompts = [row.prompt for row in episodes()[:3]]
    requests = [Request(prompt, 4, frozenset(), Sampling(temperature=0), torch.Generator()) for prompt in prompts]
    (decode if decodes_exactly(model) else decode_without_cache)(model, requests, lambda _: None, lambda: False)
    for request in requests:
        logits = reference.response_logits(model, request.prompt_ids, request.token_ids)
        assert request.log_probs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


def test_the_docs_table_says_how_each_family_runs(folders):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "models.md").read_text()
    table = {}
    for names, *cells in re.findall(
        r"^\| (.+?) \| (.+?) \| (.+?) \|$", page.split("## Families")[1].split("##")[0], re.M
    ):
        table |= dict.fromkeys(names.split("; "), cells)

    def described(name, attention):
        trial = try_model(build_skeleton(load_model(folders[name]).config, False), attention, longest=42)
        layout = {"alone": "One at a time"}.get(trial.packing, trial.packing.capitalize())
        return layout + (f", {trial.attention}" if trial.attention != attention else "")

    del table["Family"]
    assert table == {name: [described(name, "flash_attention_2"), described(name, "sdpa")] for name in FAMILIES}
