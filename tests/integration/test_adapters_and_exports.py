"""Adapters of students and teachers, and what is saved and sent to the rollouts, in the real worker on two ranks."""

import asyncio
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.integration.test_transformers_server import make_server
from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.families import save_family
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import load_adapted, load_model, save_adapter, save_gentle_model
from verl_opd.errors import UserError
from verl_opd.models.adapters import lora_scale

MODEL = "actor_rollout_ref.model"
NEW = f"{MODEL}.lora_rank=4"


@dataclass
class Case:
    overrides: str = ""
    student: str = "student"
    adapter: dict | None = None  # peft's settings of the one that is continued
    teacher: str = "teacher"
    teachers_adapter: dict | None = None


CASES = {
    "full, from bf16 files, with small steps": Case(f"{ACTOR}.optim.lr=1e-5", student="as_published"),
    "full, tied": Case(student="tied"),
    "LoRA": Case(NEW),
    "LoRA, peft's own targets": Case(f"{NEW} {MODEL}.target_modules=null"),
    "LoRA on the head": Case(f"{NEW} {MODEL}.target_modules=[q_proj,lm_head]"),
    "LoRA on the embedding": Case(f"{NEW} {MODEL}.target_modules=[q_proj,embed_tokens]"),
    "LoRA on an MoE": Case(NEW, student="moe"),
    "LoRA on GPT-2": Case(NEW, student="gpt2"),
    "continued LoRA, saved with dropout": Case(adapter={"lora_dropout": 0.5}),
    "continued rsLoRA": Case(adapter={"use_rslora": True}),
    "continued DoRA": Case(adapter={"use_dora": True}),
    "continued LoRA on an MoE": Case(student="moe", adapter={}),
    "ranks and scales by layer": Case(adapter={"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "whole modules and biases": Case(student="qwen2", adapter={"modules_to_save": ["norm", "lm_head"], "bias": "all"}),
    "teacher's LoRA, full": Case(f"{LOSS}.support=full", teachers_adapter={}),
    "teacher's DoRA": Case(teachers_adapter={"use_dora": True}),
    "teacher's LoRA on an MoE": Case(teacher="moe", teachers_adapter={}),
    "teacher's LoRA on a tied head": Case(teacher="tied", teachers_adapter={"target_modules": ["q_proj", "lm_head"]}),
    "a teacher in FP8": Case(teacher="fp8"),
}
BF16 = " ".join(f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref"))
OFFLOAD = f"{BF16} {ACTOR}.fsdp_config.param_offload=true {ACTOR}.fsdp_config.optimizer_offload=true"
FSDP1 = f"{OFFLOAD} {ACTOR}.strategy=fsdp"
# In bf16 on the second device.
AS_ON_GPUS = {
    "offloaded DoRA, both sides": Case(OFFLOAD, adapter={"use_dora": True}, teachers_adapter={"use_dora": True}),
    "offloaded hybrid": Case(OFFLOAD, student="hybrid", teacher="hybrid_teacher"),
    "LoRA on bf16 weights": Case(f"{BF16} {ACTOR}.fsdp_config.model_dtype=bf16", adapter={}),
    "FSDP1, tied": Case(FSDP1, student="tied"),
    "FSDP1, LoRA, both sides": Case(FSDP1, adapter={}, teachers_adapter={}),
    "FSDP1, LoRA on the head": Case(
        f"{FSDP1} {ACTOR}.optim.lr=2e-2", adapter={"target_modules": ["lm_head", "q_proj"]}
    ),
}


def reference_models(case, folders, adapters):
    pairs = zip((case.student, case.teacher), adapters, strict=True)
    bases = [(folders.get(f"{name}_dequantized", folders[name]), adapter) for name, adapter in pairs]
    return [load_adapted(base, adapter) if adapter else load_model(base) for base, adapter in bases]


def compute_on_rank(cases, folders, data_file, root):
    results = {}
    for name, (student, teacher, overrides) in cases.items():
        config = from_first_rank(
            workers.guarded_config, folders[student], folders[teacher], data_file, workers.LOSS_THAT_FALLS, *overrides
        )
        worker, rows = workers.build_worker(config), workers.random_episodes()
        first = workers.take_step(worker, workers.share_of(worker, rows))
        for _ in range(2):
            workers.take_step(worker, workers.share_of(worker, rows))
        worker.save_checkpoint(f"{root}/{name}")
        weights, adapter = worker.actor.engine.get_per_tensor_param(base_sync_done=True)
        sent = {key: weight.detach().cpu().clone() for key, weight in weights}, adapter
        results[name] = first, workers.take_step(worker, workers.share_of(worker, rows))[0], sent
    return results, late_fault(folders, data_file, root)


def late_fault(folders, data_file, root):
    """The teacher's weights arrive after the guards have run, and lack its head."""
    late = Path(root) / f"late_{torch.distributed.get_rank()}"
    shutil.copytree(folders["teacher"], late, ignore=shutil.ignore_patterns("*.safetensors"))
    config = workers.guarded_config(folders["student"], late, data_file)
    weights = load_file(f"{folders['teacher']}/model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, late / "model.safetensors")
    try:
        workers.build_worker(config)
    except UserError as error:
        return str(error)


def save_in_fp8(folder, dequantized, source):
    """One scale for each block of 32 × 32, as the published FP8 checkpoints have for 128 × 128."""
    weights, plain = load_file(f"{source}/model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 1 / 64)
        plain[name] = weights[name].float() / 64
    for target, stored in ((folder, weights), (dequantized, load_file(f"{source}/model.safetensors") | plain)):
        shutil.copytree(source, target)
        save_file(stored, target / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder), str(dequantized)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    published = Path(save_gentle_model(root / "as_published", seed=1))
    load_model(published).bfloat16().save_pretrained(published)
    (published / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": [2, 7]}))
    folders = {"student": tiny.student, "tied": tiny.tied_student, "teacher": tiny.teacher, "moe": tiny.moe_student}
    folders["fp8"], folders["fp8_dequantized"] = save_in_fp8(root / "fp8", root / "dequantized", tiny.teacher)
    others = {"gpt2": save_family(root / "gpt2", "GPT-2"), "qwen2": save_family(root / "qwen2", "Qwen2")}
    others |= {name: save_family(root / name, "Qwen3-Next", len(name)) for name in ("hybrid", "hybrid_teacher")}
    return folders | others | {"as_published": str(published)}


@pytest.fixture(scope="module")
def adapters(folders, tmp_path_factory):
    def saved(base, settings):
        return settings is not None and save_adapter(tmp_path_factory.mktemp("adapter"), folders[base], **settings)

    return {
        name: (saved(case.student, case.adapter), saved(case.teacher, case.teachers_adapter))
        for name, case in (CASES | AS_ON_GPUS).items()
    }


@pytest.fixture(scope="module")
def run_cases(request, warm, folders, adapters, tiny, tmp_path_factory):
    def run(table, variables=None):
        root, cases = tmp_path_factory.mktemp("ranks"), {}
        for name in [name for name in selected_cases(request) if name in table]:
            case, keys = table[name], (f"{MODEL}.lora_adapter_path", f"{TEACHER}.adapter_path")
            paths = [f"{key}={path}" for key, path in zip(keys, adapters[name], strict=True) if path]
            cases[name] = case.student, case.teacher, [f"{ACTOR}.optim.lr=2e-3", *paths, *case.overrides.split()]
        steps, fault = on_two_ranks(warm, compute_on_rank, root, cases, folders, tiny.data, root, variables=variables)[
            0
        ]
        return {"root": root, "late fault": fault} | steps

    return run


@pytest.fixture(scope="module")
def results(run_cases):
    return run_cases(CASES)


@pytest.fixture(scope="module")
def results_as_on_gpus(run_cases):
    return run_cases(AS_ON_GPUS, environment.variables(megatron=False, bf16=True))


def loss_of(student, teacher, case):
    options = {"support": "full"} if "support=full" in case.overrides else {}
    merged = (2, 7) if case.student == "as_published" else ()
    return reference.distillation_step(student, teacher, workers.random_episodes(), merged=merged, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_first_step_is_that_of_the_adapted_models(results, folders, adapters, name):
    case, ((loss, gradients), _, _) = CASES[name], results[name]
    student, teacher = reference_models(case, folders, adapters[name])
    assert loss == pytest.approx(loss_of(student, teacher, case)[0], rel=1e-4)
    if NEW not in case.overrides:
        trained = {key: weight.grad for key, weight in student.named_parameters() if weight.requires_grad}
        assert gradients.keys() == trained.keys()
        for key, right in trained.items():
            if "lora_A" not in key and right is not None:
                assert (gradients[key] - right).norm() <= 1e-4 * right.norm() + 1e-7, key


@pytest.mark.parametrize("name", CASES)
def test_the_export_and_the_rollouts_have_the_trained_model(results, folders, adapters, name):
    case, ((before, _), after, (weights, adapter)) = CASES[name], results[name]
    _, teacher = reference_models(case, folders, adapters[name])
    exported = AutoModelForCausalLM.from_pretrained(results["root"] / name / "huggingface")
    error = abs(loss_of(exported, teacher, case)[0] / after - 1)
    print(f"export {error:.1e}")
    assert error < 1e-4 and error < 0.02 * (1 - after / before)
    original = load_model(folders[case.student])
    assert exported.get_input_embeddings().padding_idx == original.get_input_embeddings().padding_idx
    assert exported.config.bos_token_id == original.config.bos_token_id

    server = make_server(folders[case.student])
    asyncio.run(server.load_adapter(weights, lora_scale(adapter)) if adapter else server.load_weights(weights))
    assert loss_of(server._model.requires_grad_(), teacher, case)[0] == pytest.approx(after, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_ON_GPUS)
def test_in_bf16_the_first_step_and_the_export_are_near_those_of_fp32(results_as_on_gpus, folders, adapters, name):
    case, ((before, _), after, _) = AS_ON_GPUS[name], results_as_on_gpus[name]
    student, teacher = reference_models(case, folders, adapters[name])
    exported = AutoModelForCausalLM.from_pretrained(results_as_on_gpus["root"] / name / "huggingface")
    assert [loss_of(model, teacher, case)[0] for model in (student, exported)] == pytest.approx(
        [before, after], rel=0.03
    )
    assert after < 0.94 * before and exported.dtype == torch.float32


@pytest.mark.parametrize("name", ["full, from bf16 files, with small steps"])
def test_a_generation_config_that_transformers_would_not_save_is_kept(results, name):
    exported = AutoModelForCausalLM.from_pretrained(results["root"] / name / "huggingface")
    assert (exported.generation_config.temperature, exported.generation_config.eos_token_id) == (0.6, [2, 7])
    assert exported.dtype == exported.config.dtype == torch.float32


def test_weights_that_the_launch_could_not_see_are_checked_before_the_first_step(results):
    assert "does not fit its config.json: it lacks lm_head.weight" in results["late fault"]
