"""The real actor worker on two FSDP2 ranks, without Ray, in the layouts that end-to-end runs have no time for."""

import pytest

from tests.support import workers
from tests.support.families import save_family
from tests.support.ranks import from_first_rank, on_two_ranks
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_model, make_tokenizer, save_model, save_prompts

MODEL = "actor_rollout_ref.model"
SECOND = "+distillation.teacher_models.second"
# name: student, teacher(s), overrides, the reference's options
CASES = {
    "untied, logit-free": ("student", "teacher", [], {}),
    "tied, logit-free": ("tied", "teacher", [f"{MODEL}.enable_gradient_checkpointing=true"], {}),
    "untied, logits": ("student", "teacher", [f"{LOSS}.logit_free=false"], {}),
    "tied, logits": ("tied", "teacher", [f"{LOSS}.logit_free=false"], {}),
    "padded rows": ("student", "teacher", [f"{MODEL}.use_remove_padding=false"], {}),
    "padded rows, fixed micro-batches, with a reference": (
        "student",
        "teacher",
        [
            f"{MODEL}.use_remove_padding=false",
            f"{ACTOR}.use_dynamic_bsz=false",
            f"{ACTOR}.ppo_micro_batch_size_per_gpu=3",
            f"{ACTOR}.use_kl_loss=true",  # its gradient is 0 only if each row meets its own scores
            f"{ACTOR}.kl_loss_coef=1",
        ],
        {},
    ),
    "a hybrid and its reference": ("hybrid", "teacher", [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=1"], {}),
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
    # Rounding moves one of these tokens out of the top k, which changes a draw of the sampled tail but not its mean.
    "bf16": (
        "student",
        "teacher",
        [
            *(f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")),
            f"{LOSS}.tail=bucket",
        ],
        {"tail": "bucket"},
    ),
}


def episodes():
    """Rank 1's last row has no live token. All of the second teacher's rows are on rank 0."""
    rows = workers.random_episodes()
    rows[0].prompt[0] = make_tokenizer().pad_token_id  # its embedding must learn like any other
    return rows, [1, 0, 1, 0, 0, 0]


def compute_on_rank(folders, data_file):
    results = {}
    for name, (student, teachers, overrides, _) in CASES.items():
        first, *second = (folders[teacher] for teacher in teachers.split())
        config = from_first_rank(
            workers.guarded_config,
            folders[student],
            first,
            data_file,
            *(override for override in overrides if "ulysses" not in override),
            *([f"{TEACHER}.key=a", f"{SECOND}.model_path={second[0]}"] if second else []),
        )
        # The guards refuse Ulysses without flash attention; these models have no attention that could go wrong.
        config.actor_rollout_ref.actor.ulysses_sequence_parallel_size = 2 if "ulysses" in name else 1
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16
        worker, (rows, routes) = workers.build_worker(config), episodes()
        results[name] = workers.take_step(worker, workers.share_of(worker, rows, routes if second else None))
    return results


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    capped = {"model_type": "gemma2", "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
    folders = {"student": tiny.student, "tied": tiny.tied_student, "teacher": tiny.teacher, "wide": tiny.padded_teacher}
    folders["capped"] = save_model(root / "capped", seed=7, **capped)
    folders["hybrid"] = save_family(root / "hybrid", "LFM2")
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
    expected, _ = workers.reference_step(
        student, [teachers[route % len(teachers)] for route in routes], rows, **options
    )
    loss, gradients = results[name]
    tolerance = 0.05 if name == "bf16" else 1e-5
    assert loss == pytest.approx(expected, rel=tolerance)
    for key, parameter in student.named_parameters():
        if "ulysses" not in name or "o_proj" not in key:  # its gradient alone depends on the attention
            error = (gradients[key] - parameter.grad).norm()
            assert error <= (0.3 if name == "bf16" else 2e-5) * parameter.grad.norm(), key
