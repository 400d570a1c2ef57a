"""A model's files against its architecture, and adapters against their model, before Ray."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.families import save_family
from tests.support.runs import ACTOR, TEACHER
from tests.support.tiny_models import load_model, save_adapter
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of
from verl_opd.errors import UserError
from verl_opd.models.inspection import require_sound_files

MODEL = "actor_rollout_ref.model"
ROLES = {"student": f"{MODEL}.path", "teacher": f"{TEACHER}.model_path"}
ADAPTER_KEYS = {"student": f"{MODEL}.lora_adapter_path", "teacher": f"{TEACHER}.adapter_path"}
NORM, EXPERT = "model.norm.weight", "model.layers.1.mlp.experts.2.up_proj.weight"


def rewriting(change, file="model.safetensors"):
    return lambda folder: save_file(change(load_file(folder / file)), folder / file)


def without(name, file="model.safetensors"):
    return rewriting(lambda weights: {key: value for key, value in weights.items() if name not in key}, file)


def renaming(rename, file="model.safetensors"):
    return rewriting(lambda weights: {rename(key): value for key, value in weights.items()}, file)


def in_shards(folder):
    model = load_model(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    return sorted(folder.glob("model-*"))


def as_bin(folder):
    torch.save(load_model(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


def cut(file):
    file.write_bytes(file.read_bytes()[:-100])


def configured(file="config.json", **settings):
    return lambda folder: (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))


def changed(source, change, tmp_path):
    change(folder := Path(shutil.copytree(source, tmp_path / "model")))
    return folder


FAULTS = {
    "peft's names": (
        "student",
        renaming(lambda key: "base_model.model." + key.replace("proj.", "proj.base_layer.")),
        r"lacks lm_head.weight, .* and 18 more tensors; it holds base_model.model.lm_head.weight",
    ),
    "no head": ("student", without("lm_head"), "it lacks lm_head.weight"),
    "tied, with neither": ("tied_student", without("embed_tokens"), "it lacks model.embed_tokens.weight"),
    "one expert short": ("moe_student", without(EXPERT), f"it lacks {EXPERT}"),
    "one expert misnamed": ("moe_student", renaming(lambda key: key.replace("2.up_", "2.UP_")), "lacks .*2.up_proj"),
    "a deeper config": ("student", configured(num_hidden_layers=3), "lacks model.layers.2."),
    "a wrong shape": ("student", rewriting(lambda w: w | {NORM: torch.ones(3)}), rf"{NORM} \(\[3\], not \[64\]\)"),
    "a missing shard": ("student", lambda folder: in_shards(folder)[1].unlink(), "lacks model-00002-of"),
    "a cut shard": ("student", lambda folder: cut(in_shards(folder)[1]), "cut or damaged model-00002-of"),
    "a cut .bin": ("student", lambda folder: cut(as_bin(folder)), "cut or damaged pytorch_model.bin"),
    "a pointer of Git LFS": (
        "student",
        lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
        "cut or damaged model.safetensors",
    ),
    "an adapter beside it": (
        "student",
        lambda folder: save_adapter(folder / "lora_adapter", folder),
        "would be left out. Set .*adapter_path=.*/lora_adapter",
    ),
    "an adapter among its files": ("student", lambda folder: save_adapter(folder, folder), "Move the adapter_"),
    "AWQ": ("student", configured(quantization_config={"quant_method": "awq", "bits": 4}), r"is quantized \(awq\)"),
}
SOUND = {
    "shards": ("moe_student", in_shards),
    ".bin": ("student", as_bin),
    "tied, in a .bin that holds both": ("tied_student", as_bin),
    "stacked experts": ("moe_student", as_bin),
    "tied, under the head's name": ("tied_student", renaming(lambda key: key.replace("model.embed_tokens", "lm_head"))),
    "no prefix": ("tied_student", renaming(lambda key: key.removeprefix("model."))),
    "no prefix, and both copies": (
        "tied_student",
        rewriting(
            lambda w: (
                {key.removeprefix("model."): value for key, value in w.items()}
                | {"lm_head.weight": w["model.embed_tokens.weight"].clone()}
            )
        ),
    ),
    "old constants": ("student", rewriting(lambda w: w | {"model.layers.0.rotary_emb.inv_freq": torch.ones(16)})),
}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", FAULTS)
def test_files_that_would_load_wrong_are_refused(guard, files, tmp_path, name, role):
    source, change, message = FAULTS[name]
    folder = changed(files[source], change, tmp_path)
    with pytest.raises(Refused, match=f"{ROLES[role]}={folder} .*{message}"):
        guard(f"{ROLES[role]}={folder}", launching=False)


@pytest.mark.parametrize("name", SOUND)
def test_what_transformers_loads_whole_is_no_fault(guard, files, tmp_path, name):
    source, change = SOUND[name]
    folder = changed(files[source], change, tmp_path)
    loaded, original = load_model(folder).state_dict(), load_model(files[source]).state_dict()
    assert all(torch.equal(loaded[key], weight) for key, weight in original.items())
    guarded = guard(f"{MODEL}.path={folder}")
    assert spec_of(guarded.config).student.files_are_checked and "warning" not in guarded.plan


def test_tensors_and_adapters_that_nothing_loads_are_warned_of(guard, files, tmp_path):
    folder = changed(files["student"], configured(num_hidden_layers=1), tmp_path)
    save_adapter(folder / "checkpoint-9", files["student"])
    plan = guard(f"{TEACHER}.model_path={folder}").plan
    assert "holds model.layers.1.input_layernorm.weight" in plan and "has an adapter in checkpoint-9" in plan


def test_a_model_on_the_hub_is_checked_once_it_is_downloaded(guard, files, tmp_path, monkeypatch):
    from verl.workers.config import HFModelConfig

    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    snapshot = repository / "snapshots" / commit
    shutil.copytree(changed(files["student"], without("lm_head"), tmp_path), snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refused, match=r"lacks lm_head\.weight"):
        guard(f"{MODEL}.path=someone/tiny")

    weights = (snapshot / "model.safetensors").rename(tmp_path / "away")
    assert not spec_of(guard(f"{MODEL}.path=someone/tiny").config).student.files_are_checked
    weights.rename(snapshot / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks lm_head\.weight"):
        require_sound_files(HFModelConfig(path="someone/tiny"), "it", None)


ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADAPTER_FAULTS = {
    "a missing tensor": (without("1.mlp.up_proj.lora_B", ADAPTER_FILE), "lacks .*layers.1.mlp.up_proj.lora_B.weight"),
    "other names": (renaming(lambda key: key.replace("layers", "blocks"), ADAPTER_FILE), "it lacks .*; it holds"),
    "fewer targets": (configured(ADAPTER_CONFIG, target_modules=["q_proj"]), "holds tensors that its adapter_config"),
    "another rank": (configured(ADAPTER_CONFIG, r=8), "size mismatch"),
    "PiSSA": (configured(ADAPTER_CONFIG, init_lora_weights="pissa"), "changes the base weights"),
    "no scale": (configured(ADAPTER_CONFIG, lora_alpha=0), "lora_alpha=0"),
    "another family": (configured(ADAPTER_CONFIG, target_modules=["c_attn"]), "cannot be put on the model"),
    "no weights": (lambda folder: (folder / ADAPTER_FILE).unlink(), "has no adapter_model.safetensors"),
    "cut": (lambda folder: cut(folder / ADAPTER_FILE), "cut or damaged"),
    "no config": (lambda folder: (folder / ADAPTER_CONFIG).unlink(), "has no readable adapter_config.json"),
}


@pytest.fixture(scope="module")
def adapter(files, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), files["student"])


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", ADAPTER_FAULTS)
def test_an_adapter_that_would_be_applied_in_part_is_refused(guard, adapter, tmp_path, name, role):
    change, message = ADAPTER_FAULTS[name]
    folder = changed(adapter, change, tmp_path)
    with pytest.raises(Refused, match=f"{ADAPTER_KEYS[role]}={folder} .*{message}"):
        guard(f"{ROLES[role]}={{student}}", f"{ADAPTER_KEYS[role]}={folder}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{MODEL}.path=ADAPTER", f"is an adapter. Set {MODEL}.path to its base model, and {MODEL}.lora_adapter_path="),
        (f"{TEACHER}.model_path=ADAPTER", f"and {TEACHER}.adapter_path="),
        (f"{TEACHER}.adapter_path=ADAPTER {TEACHER}.placement=pool", "is not applied with placement=pool"),
        (f"{TEACHER}.adapter_path=ADAPTER {TEACHER}.placement=self", "is not applied with placement=self"),
        (f"{TEACHER}.adapter_path=ADAPTER model_engine=megatron", "is not applied on Megatron"),
        (f"{MODEL}.lora.adapter_path=ADAPTER", "is for Megatron, and FSDP would not load it"),
        (f"{MODEL}.lora.adapter_path=ADAPTER model_engine=megatron", "is not loaded at rank 0"),
        (f"{MODEL}.lora_adapter_path=/no/such/adapter", "has no readable adapter_config.json"),
        (f"{MODEL}.lora_rank=4 {MODEL}.target_modules=[qkv]", "cannot be put on the model"),
        (f"{MODEL}.lora_rank=4 {MODEL}.path={{tied_student}} {MODEL}.target_modules=[embed_tokens]", "those tied"),
        (f"{MODEL}.lora_rank=4 {MODEL}.path={{tied_student}} {MODEL}.target_modules=[lm_head]", "those tied"),
        (f"{MODEL}.lora_rank=4 {MODEL}.path={{moe_student}} {ACTOR}.strategy=fsdp", "which FSDP1 cannot shard"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(guard, adapter, overrides, message):
    with pytest.raises(Refused) as refused:
        guard(*overrides.replace("ADAPTER", adapter).split(), hardware=None)
    assert message in str(refused.value)


def test_only_lora_is_taken(guard, files, tmp_path):
    get_peft_model(load_model(files["student"]), IA3Config(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    with pytest.raises(Refused, match="IA3 adapter, and not LoRA"):
        guard(f"{MODEL}.lora_adapter_path={tmp_path}")


def test_the_folder_of_verls_merger_serves_once_its_adapter_is_named(guard, files, tmp_path):
    folder = changed(files["student"], lambda folder: save_adapter(folder / "lora_adapter", folder), tmp_path)
    paths = (f"{ROLES[role]}={folder} {ADAPTER_KEYS[role]}={folder}/lora_adapter" for role in ROLES)
    guarded = guard(*" ".join(paths).split())
    assert guarded.plan.count(f"{folder} with the adapter {folder}/lora_adapter") == 2
    assert guarded.config.actor_rollout_ref.model.lora_rank == 4


def test_rollouts_get_merged_weights_only_where_an_adapter_would_not_do(guard, files, tmp_path):
    def merges(*overrides):
        return guard(f"{MODEL}.lora_rank=4", *overrides).config.actor_rollout_ref.model.lora.merge

    assert not merges() and merges("trainer.v1.trainer_mode=separate_async")
    assert merges(f"{MODEL}.path={save_family(tmp_path, 'GPT-2')}")
