"""Each repair acts on stock verl and stands aside on a fixed copy, and the result is right on both."""

import functools
import json
import logging
import runpy
import socket
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from tests.contract.conftest import INSTALLED
from tests.support import workers
from tests.support.families import save_family
from tests.support.ranks import on_ranks
from tests.support.runs import ACTOR
from tests.support.tiny_models import load_model
from verl_opd.integration.contract import CLAUSES
from verl_opd.integration.contract.source import Tree
from verl_opd.integration.repairs.faults import fails

MODEL = "actor_rollout_ref.model"
FAULTS = {
    "flush in a log call",
    "unreserved master port",
    "an import of TRL's value head",
    "a vision tower's output as a tensor",
    "a model class without a head",
    "a need for counts of heads",
    "uncounted padding",
    "a snapshot that is no copy",
    "the checkpoint's optimizer settings",
    "rounded fp32 buffers",
    "FSDP2 starts with the adapter off",
    "an adapted layer as a unit",
    "a frozen pad token",
    "padding rows longer than any real one",
}
# For the faults that `patches/` has no fix of: a file, a text and what replaces it.
OTHER_FIXES = [
    ("trainer/ppo/padding_utils.py", "SEQ_LEN = 128", "SEQ_LEN = 42"),
    ("models/transformers/qwen2_vl.py", "0.0 * image_embeds.mean()", "0.0 * image_embeds.pooler_output.mean()"),
    ("workers/config/model.py", '"pad_token_id": self.tokenizer.pad_token_id,', ""),
    (
        "utils/fsdp_utils.py",
        'in _wrap_by_name and hasattr(module, "weight")',
        "in _wrap_by_name and not module._modules",
    ),
]


def set_up_separate_async():
    from verl.trainer.ppo.v1 import trainer_separate_async as module

    from verl_opd.integration.repairs.separate_async_logger import silence_faulty_log_call

    silence_faulty_log_call()
    trainer = object.__new__(module.PPOTrainerSeparateAsync)
    trainer._enable_hybrid_replicas = False
    trainer.config, trainer.llm_server_manager, trainer.actor_rollout_wg = MagicMock(), MagicMock(), MagicMock()
    trainer.config.actor_rollout_ref.rollout.prometheus.enable = False
    parts = {name: MagicMock() for name in ("LLMServerManager", "CheckpointEngineManager", "omega_conf_to_dataclass")}
    with patch.multiple(module, **parts), patch.object(module.PPOTrainer, "_setup"):
        trainer._setup()
    return trainer.current_mode.name


def is_master_port_held():
    from verl.single_controller.ray import base

    from verl_opd.integration.repairs.master_port import reserve_master_ports

    reserve_master_ports(base)
    with patch("ray.util.get_node_ip_address", lambda: "127.0.0.1"):
        address, port = base.get_master_addr_port._function()
    with socket.socket() as other:
        is_held = fails(lambda: other.bind((address, int(port))))
    return is_held and torch.distributed.TCPStore(address, int(port), is_master=True).port == int(port)


def tokens_of_a_padding_row():
    from verl.trainer.ppo.padding_utils import construct_minimal_padding_template

    from verl_opd.integration.repairs.padding_rows import shorten_padding_rows

    shorten_padding_rows(42)
    row, tag = construct_minimal_padding_template({}, {}, 0)
    return len(row["input_ids"]), tag["seq_len"]


def roles_of_an_objective_that_reads_the_reference(tiny):
    """With no KL term, so that neither verl would load a reference."""
    from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

    from verl_opd.config.spec import spec_of
    from verl_opd.integration.driver.building import pools_and_workers

    overrides = ("algorithm=opd_pg", "algorithm.token_advantage.fn=exopd", f"{ACTOR}.kl_loss_coef=0")
    trainer = object.__new__(PPOTrainerSync)
    trainer.config = workers.guarded_config(tiny.student, tiny.teacher, tiny.data, *overrides)
    trainer.use_teacher_policy, trainer.use_reference_policy = False, True
    with pools_and_workers(trainer, spec_of(trainer.config)):
        trainer._init_resource_pool_mgr()
    return [role.name for role in trainer.role_worker_mapping]


def vision_models_states():
    """Of a text, before and after verl's patches, beside a TRL that has no value head."""
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration
    from verl.models.transformers import monkey_patch

    from verl_opd.integration.repairs.model_patches import apply_verls_patches

    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    model = Qwen2VLForConditionalGeneration(Qwen2VLConfig(text_config=text, vision_config=vision))
    states = functools.partial(model.model, input_ids=torch.tensor([[1, 2, 3]]))
    before = states().last_hidden_state
    sys.modules["trl"] = ModuleType("trl")
    with patch.object(monkey_patch, "is_trl_available", lambda: True):
        apply_verls_patches(model, use_remove_padding=False)
    del sys.modules["trl"]
    return before.tolist(), states().last_hidden_state.tolist()


def worker_for(student, teacher, data, *overrides):
    config = workers.guarded_config(student, teacher, data, "trainer.n_gpus_per_node=1", *overrides)
    config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 24
    return workers.build_worker(config)


@torch.no_grad()
def weights_change_since_a_snapshot(model):
    from verl.utils import fsdp_utils

    snapshot = fsdp_utils.fsdp2_sharded_save_to_cpu(model)
    shard = next(model.parameters()).to_local()
    before = shard.clone()
    shard.add_(1)
    fsdp_utils.fsdp2_sharded_load_from_cpu(model, *snapshot)
    return float((shard - before).abs().max())


def train_gpt2(gpt2, tiny, folder):
    worker = worker_for(gpt2, tiny.teacher, tiny.data, f"{MODEL}.use_remove_padding=false", f"{ACTOR}.optim.lr=1e-3")
    engine, shapes = worker.actor.engine, []
    engine.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].numel()))
    step = workers.take_step(worker, workers.share_of(worker, workers.random_episodes()))
    worker.save_checkpoint(f"{folder}/checkpoint")
    engine.optimizer.param_groups[0]["initial_lr"] = 5e-4  # as a launch with another rate has it
    worker.load_checkpoint(f"{folder}/checkpoint")
    return {
        "step": step,
        "largest micro-batch": max(shapes),
        "rate": engine.optimizer.param_groups[0]["lr"],
        "change": weights_change_since_a_snapshot(engine.module),
    }


def train_an_adapter_in_bf16(tiny):
    """The reference's pass, with the adapter off, comes first."""
    lora = f"{MODEL}.lora_rank=4 {MODEL}.target_modules=[q_proj,lm_head] {ACTOR}.use_kl_loss=true"
    bf16 = f"{ACTOR}.fsdp_config.model_dtype=bf16 {ACTOR}.kl_loss_coef=1"
    worker = worker_for(tiny.student, tiny.teacher, tiny.data, *lora.split(), *bf16.split())
    _, gradients = workers.take_step(worker, workers.share_of(worker, workers.random_episodes()))
    model = worker.actor.engine.module
    return {
        "head's gradient": next(value for key, value in gradients.items() if "lm_head.lora_B" in key),
        "frequencies": next(buffer for name, buffer in model.named_buffers() if name.endswith(".inv_freq")),
        "padding index": model.get_input_embeddings().padding_idx,
    }


def use_every_repair(gpt2, tiny, folder):
    seen = {}
    logger = logging.getLogger(fails.__module__)
    logger.setLevel(logging.DEBUG)
    logger.addFilter(lambda record: seen.setdefault(record.args[0], set()).add(record.args[1]))
    results = {"mode": set_up_separate_async(), "port is held": is_master_port_held(), "vision": vision_models_states()}
    results |= {"padding": tokens_of_a_padding_row(), "roles": roles_of_an_objective_that_reads_the_reference(tiny)}
    return results | train_gpt2(gpt2, tiny, folder) | train_an_adapter_in_bf16(tiny) | {"seen": seen}


def fixed_verl(tree):
    script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "check_patches.py")))
    script.copy_installed_verl(tree)
    script.git_apply(tree, sorted(script.PATCH_FOLDER.glob("*.patch")), "--exclude=tests/*")
    for name, faulty, fixed in OTHER_FIXES:
        file = tree / "verl" / name
        assert faulty in file.read_text()
        file.write_text(file.read_text().replace(faulty, fixed))
    return {"PYTHONPATH": str(tree)}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("gpt2"), "GPT-2")


@pytest.fixture(scope="module", params=["stock", "fixed"])
def run(request, warm, gpt2, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    variables = fixed_verl(folder) if request.param == "fixed" else None
    (results,) = on_ranks(1, warm, use_every_repair, folder, gpt2, tiny, folder, variables=variables)
    tree = Tree(folder / "verl" if variables else INSTALLED)
    breaches = [breach for clause in CLAUSES for seam in clause.seams if (breach := seam.breach(tree))]
    return results | {"verl": request.param, "breaches": breaches}


def test_each_repair_looks_for_its_fault_and_acts_only_on_stock_verl(run):
    repaired = {fault for fault in FAULTS if "repaired" in run["seen"][fault]}
    assert repaired == (FAULTS if run["verl"] == "stock" else set())


def test_separate_async_ends_its_setup_and_the_master_port_waits_for_the_ranks(run):
    assert (run["mode"], run["port is held"]) == ("TRAINER", True)


def test_a_padding_row_is_no_longer_than_a_real_one_may_be(run):
    assert run["padding"] == (42, 42)


def test_the_patches_keep_the_contract_and_the_room_for_a_reference(run):
    assert run["roles"] == ["ActorRolloutRef"] and run["breaches"] == []


def test_a_vision_model_reads_a_text_as_in_plain_transformers(run):
    torch.testing.assert_close(*run["vision"])


def test_gpt2_in_padded_micro_batches_takes_the_step_of_plain_transformers(run, gpt2, tiny):
    student, (loss, gradients) = load_model(gpt2), run["step"]
    expected, _ = workers.reference_step(student, load_model(tiny.teacher), workers.random_episodes())
    assert loss == pytest.approx(expected, rel=1e-4) and run["largest micro-batch"] <= 24
    workers.assert_gradients(gradients, student, 1e-4)


def test_a_resume_keeps_the_configs_rate_and_a_snapshot_keeps_its_weights(run):
    assert (run["rate"], run["change"]) == (5e-4, 0)


def test_an_adapted_head_learns_on_bf16_weights_whose_frequencies_stay_exact(run, tiny):
    plain = load_model(tiny.student)
    torch.testing.assert_close(run["frequencies"], plain.model.rotary_emb.inv_freq, rtol=0, atol=0)
    assert run["head's gradient"].norm() > 0 and run["padding index"] == plain.get_input_embeddings().padding_idx


@pytest.mark.parametrize(
    ("reported", "expected"),
    [([2, 2, 2, 2], [3, 3, 3, 2]), ([2, 3, 3, 3], [2, 3, 3, 3]), ([0, 4, 4, 3], [0, 4, 4, 3])],
    ids=["rounded down", "fixed, on the last ranks", "fixed, by each rank's real tokens"],
)
def test_context_parallel_ranks_report_eleven_tokens_in_all(reported, expected, monkeypatch):
    from verl_opd.integration.repairs import token_counts

    monkeypatch.setattr(token_counts, "get_device_id", lambda: "cpu")
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total, group: total.fill_(sum(reported)))
    groups = [SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: 4) for rank in range(4)]
    shares = [token_counts.with_remainder(torch.tensor(reported[group.rank()]), 11, group) for group in groups]
    assert shares == expected


@pytest.mark.parametrize(("stated", "is_rewritten"), [("bfloat16", True), ("float32", False)])
def test_a_saved_config_is_rewritten_only_if_it_misstates_the_dtype(tiny, tmp_path, stated, is_rewritten):
    from verl_opd.integration.repairs.saved_student import finish_saved_student

    load_model(tiny.student).save_pretrained(tmp_path / "huggingface")
    file = Path(tmp_path, "huggingface", "config.json")
    file.write_text(before := json.dumps(json.loads(file.read_text()) | {"dtype": stated}))
    model = SimpleNamespace(generation_config=None, local_hf_config_path=tiny.student, override_config={})
    finish_saved_student(tmp_path, [2], model)
    assert (json.loads(file.read_text())["dtype"], file.read_text() != before) == ("float32", is_rewritten)


@pytest.mark.parametrize("gathered_in", [torch.float32, torch.int32])
def test_token_ids_are_still_integers_once_the_context_parallel_ranks_are_gathered(gathered_in):
    from verl_opd.integration.repairs.gathered_dtypes import in_the_outputs_dtype

    ids = torch.tensor([[0, 262_143, -1]], dtype=torch.int32)
    gathered = torch.nested.as_nested_tensor(list(ids.to(gathered_in)), layout=torch.jagged)
    result = in_the_outputs_dtype(lambda _: gathered, None, [ids], {})
    torch.testing.assert_close(result.values(), ids[0])
    assert (result is gathered) == (gathered_in == ids.dtype)


def test_a_probe_that_raises_leaves_its_repair_on():
    assert [fails(probe) for probe in (lambda: 1 / 0, lambda: False, lambda: True, print)] == [True, True, False, False]
