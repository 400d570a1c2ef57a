"""The real actor worker on two FSDP2 ranks, without Ray, in the layouts that end-to-end runs have no time for."""

import random

import pytest
import torch

from tests.support import reference
from tests.support.configs import config_with
from tests.support.ranks import on_two_ranks
from tests.support.runs import ACTOR, LOSS, TEACHER, TINY
from tests.support.tiny_models import VOCAB_SIZE, load_model, make_tokenizer, save_model, save_prompts

MODEL = "actor_rollout_ref.model"
SECOND = "+distillation.teacher_models.second"
# name: student, teacher(s), overrides, the reference's options
CASES = {
    "untied, logit-free": ("student", "teacher", [], {}),
    "tied, logit-free": ("tied", "teacher", [f"{MODEL}.enable_gradient_checkpointing=true"], {}),
    "untied, logits": ("student", "teacher", [f"{LOSS}.logit_free=false"], {}),
    "tied, logits": ("tied", "teacher", [f"{LOSS}.logit_free=false"], {}),
    "padded rows": ("student", "teacher", [f"{MODEL}.use_remove_padding=false"], {}),
    "pad_to_length": (
        "student",
        "teacher",
        [f"{ACTOR}.pad_to_length=true", f"{ACTOR}.fsdp_config.pad_to_length_bucket=64"],
        {},
    ),
    "fixed micro-batches": (
        "student",
        "teacher",
        [f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"],
        {},
    ),
    "student's top k": ("student", "teacher", [f"{LOSS}.support=student_topk"], {"support": "student_topk"}),
    "wider student": ("wide", "teacher", [], {}),
    "soft-capped student": ("capped", "teacher", [f"{LOSS}.support=full"], {"support": "full"}),
    "soft-capped teacher": ("student", "capped", [], {}),
    "two teachers, full": ("student", "teacher tied", [f"{LOSS}.support=full"], {"support": "full"}),
    "ulysses": ("local", "local_teacher", [f"{ACTOR}.ulysses_sequence_parallel_size=2"], {}),
    "ulysses, full, logits": (
        "local",
        "local_teacher",
        [f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{LOSS}.support=full", f"{LOSS}.logit_free=false"],
        {"support": "full"},
    ),
    "bf16": (
        "student",
        "teacher",
        [f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")],
        {},
    ),
}


def episodes():
    """Rank 1's last row has no live token. All of the second teacher's rows are on rank 0."""
    rng = random.Random(0)
    rows = []
    for prompt, response in [(3, 9), (6, 2), (2, 5), (4, 7), (7, 8), (3, 1)]:
        mask = [int(len(rows) < 5 and (column == 0 or rng.random() < 0.8)) for column in range(response)]
        rows.append(
            reference.Episode(
                rng.choices(range(VOCAB_SIZE), k=prompt), rng.choices(range(VOCAB_SIZE), k=response), mask
            )
        )
    rows[0].prompt[0] = make_tokenizer().pad_token_id  # its embedding must learn like any other
    return rows, [1, 0, 1, 0, 0, 0]


def compute_on_rank(folders, data_file):
    from verl.utils.tensordict_utils import get, get_tensordict

    from verl_opd.guards import apply_guards
    from verl_opd.integration import batch_layout
    from verl_opd.integration.actor_worker import ActorWorker
    from verl_opd.integration.verl_inspector import VerlInspector
    from verl_opd.settings.run import settings_of

    results = {}
    for name, (student, teachers, overrides, _) in CASES.items():
        first, *second = (folders[teacher] for teacher in teachers.split())
        config = config_with(
            "algorithm=opd",
            "hardware=cpu",
            *TINY,
            f"{MODEL}.path={folders[student]}",
            f"{TEACHER}.model_path={first}",
            f"data.train_files={data_file}",
            "data.filter_overlong_prompts=false",
            *(override for override in overrides if "ulysses" not in override),
            *([f"{TEACHER}.key=a", f"{SECOND}.model_path={second[0]}"] if second else []),
        )
        apply_guards(config, VerlInspector(), launching=False)
        # The guards refuse Ulysses without flash attention; these models have no attention that could go wrong.
        ulysses = config.actor_rollout_ref.actor.ulysses_sequence_parallel_size = 2 if "ulysses" in name else 1
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16
        config.actor_rollout_ref.actor.optim.clip_grad = 1e9
        worker = type("Worker", (ActorWorker,), {"settings": settings_of(config)})(
            config.actor_rollout_ref, "actor", config.distillation
        )
        worker.init_model()

        rows, routes = episodes()
        share = slice(None) if ulysses == 2 else slice(3 * worker.rank, 3 * worker.rank + 3)
        columns = {
            "prompts": [row.prompt for row in rows],
            "responses": [row.response for row in rows],
            "input_ids": [row.prompt + row.response for row in rows],
            "position_ids": [list(range(len(row.prompt + row.response))) for row in rows],
            "loss_mask": [row.mask for row in rows],
            "response_mask": [row.mask for row in rows],
        }
        fields = {
            key: batch_layout.nested([torch.tensor(row) for row in values[share]]) for key, values in columns.items()
        }
        fields[batch_layout.TEACHER] = torch.tensor(routes[share])[:, None] * len(second)
        gradients, engine = {}, worker.actor.engine

        def keep_gradients(step=engine.optimizer_step, module=engine.module, gradients=gradients):
            gradients.update({key: parameter.grad.full_tensor() for key, parameter in module.named_parameters()})
            return step()

        engine.optimizer_step = keep_gradients
        worker.score_with_teachers(get_tensordict(fields))
        output = worker.update_actor(get_tensordict(fields))
        results[name] = output is not None and get(output, "metrics")["distillation/loss"][0], gradients
    return results


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    capped = {"model_type": "gemma2", "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
    folders = {"student": tiny.student, "tied": tiny.tied_student, "teacher": tiny.teacher, "wide": tiny.padded_teacher}
    folders["capped"] = save_model(root / "capped", seed=7, **capped)
    for seed, name in enumerate(["local", "local_teacher"]):
        model = load_model(save_model(root / name, seed=seed))
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.data.zero_()
        model.save_pretrained(root / name)
        folders[name] = str(root / name)
    return folders


@pytest.fixture(scope="module")
def results(warm, folders, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    data = save_prompts(folder / "data.parquet", tiny.prompts, data_source=["a", "second"] * 4)
    return on_two_ranks(warm, compute_on_rank, folder, folders, data)[0]


@pytest.mark.parametrize("name", CASES)
def test_loss_and_every_gradient_match_an_unsharded_model(results, folders, name):
    student, teachers, _, options = CASES[name]
    student, teachers = load_model(folders[student]), [load_model(folders[each]) for each in teachers.split()]
    rows, routes = episodes()
    expected, _ = reference.distillation_step(
        student, [teachers[route % len(teachers)] for route in routes], rows, **options
    )
    loss, gradients = results[name]
    tolerance = 0.05 if name == "bf16" else 1e-5
    assert loss == pytest.approx(expected, rel=tolerance)
    for key, parameter in student.named_parameters():
        if "ulysses" not in name or "o_proj" not in key:  # its gradient alone depends on the attention
            error = (gradients[key] - parameter.grad).norm()
            assert error <= (0.3 if name == "bf16" else 2e-5) * parameter.grad.norm(), key
