"""The exported model is the trained one, in whichever form the run saved it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.runs import SUPPORT
from tests.support.saved_runs import SavedRun, edit_json
from tests.support.tiny_models import chat, load_adapted, load_model, save_adapter, save_gentle_model, save_model
from verl_opd.errors import UserError
from verl_opd.export import shards, student
from verl_opd.export.privacy import Privacy
from verl_opd.export.template import set_template_defaults
from verl_opd.models.saved_config import with_original_token_ids

IDS = torch.arange(4, 24)[None]


def assert_same(folder, right, **options):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values())
    torch.testing.assert_close(model(IDS).logits, right(IDS).logits, atol=1e-4, rtol=1e-4)
    return model


def edit_weights(folder, **changes):
    weights = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in weights.items() if each is not None}, folder / "model.safetensors")


def test_an_moe_in_many_shards_loses_verls_settings(tiny, tmp_path, monkeypatch):
    run = SavedRun(tmp_path, tiny.moe_student)
    right = load_model(saved := run.save(1))
    edit_json(saved / "config.json", pad_token_id=2, attn_implementation="flash_attention_2", dtype="bfloat16")
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    run.export()
    sizes = [file.stat().st_size for file in run.out.glob("*.safetensors")]
    assert len(sizes) > 5 and max(sizes) < 52_000
    assert len({file.stat().st_mode for file in run.out.iterdir()}) == 1
    model = assert_same(run.out, right)
    model(torch.tensor([[5, 2, 6]]), labels=torch.tensor([[5, 2, 6]])).loss.backward()
    assert model.get_input_embeddings().weight.grad[2].norm() > 0


@pytest.mark.parametrize(
    ("saved", "original", "chosen", "right"),
    [
        ({"pad_token_id": 2, "bos_token_id": None}, {"bos_token_id": 1}, (), {"bos_token_id": 1}),
        ({"pad_token_id": 2}, {"pad_token_id": 0}, (), {"pad_token_id": 0}),
        ({"pad_token_id": 2}, {"pad_token_id": 0}, ["pad_token_id"], {"pad_token_id": 2}),
        ({"eos_token_id": 1}, {"eos_token_id": [1, 106]}, (), {"eos_token_id": [1, 106]}),
        ({"eos_token_id": 2}, {"eos_token_id": 0}, (), {"eos_token_id": 2}),
        ({"text_config": {"pad_token_id": 2}}, {"text_config": {}}, (), {"text_config": {}}),
    ],
)
def test_the_token_ids_are_the_original_configs(saved, original, chosen, right):
    assert with_original_token_ids(saved, original, chosen) == right


@pytest.mark.parametrize("is_parted", [False, True])
def test_tied_weights_are_stored_once_unless_they_differ(tiny, tmp_path, is_parted):
    run = SavedRun(tmp_path, tiny.tied_student)
    embedding = load_file((saved := run.save(1)) / "model.safetensors")["model.embed_tokens.weight"]
    edit_weights(saved, **{"lm_head.weight": embedding * (1 + is_parted)})
    run.export()
    assert ("lm_head.weight" in load_file(run.out / "model.safetensors")) == is_parted
    assert assert_same(run.out, load_model(saved)).config.tie_word_embeddings != is_parted


@pytest.mark.parametrize(
    ("base", "options", "is_streamed"),
    [("tied_student", {"use_rslora": True}, True), ("student", {"use_dora": True}, False), ("moe_student", {}, False)],
)
def test_megatrons_adapter_is_merged_in_fp32(tiny, tmp_path, monkeypatch, base, options, is_streamed):
    shutil.copytree(getattr(tiny, base), original := tmp_path / "base")
    load_model(original).bfloat16().save_pretrained(original)
    run = SavedRun(tmp_path, original)
    adapter = save_adapter(run.save(1, place="model/huggingface", weights=False) / "adapter", original, **options)
    if is_streamed:
        monkeypatch.delattr(student, "save_merged")
    run.export()
    assert assert_same(run.out, load_adapted(original, adapter)).dtype == torch.float32
    assert not [path for path in run.out.iterdir() if path.is_dir() or "adapter" in path.name]


def test_an_adapter_needs_all_its_tensors_and_the_very_model_that_it_was_trained_on(tiny, tmp_path):
    run = SavedRun(tmp_path, shutil.copytree(tiny.student, tmp_path / "base"))
    adapter = Path(save_adapter(run.save(1, weights=False) / "adapter", tiny.student))
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match=r"holds only an adapter.*Pass --base"):
        run.export()
    with pytest.raises(UserError, match="other weights than those that the run started from"):
        run.export(base=tiny.padded_teacher)
    run.export(base=tiny.student)
    assert_same(run.out, load_adapted(tiny.student, adapter))
    save_file(dict(list(load_file(file := adapter / "adapter_model.safetensors").items())[2:]), file)
    with pytest.raises(UserError, match=r"lacks base_model\.model"):
        run.export(base=tiny.student)


def test_a_cast_says_what_it_costs_and_may_not_undo_the_training(tmp_path):
    run = SavedRun(tmp_path, save_gentle_model(tmp_path / "base", seed=1))
    trained = load_file(run.save(1, moved_by=3e-4) / "model.safetensors")
    said = run.export(dtype="bfloat16")
    before, cast = (load_file(Path(folder, "model.safetensors")) for folder in (run.student, run.out))
    error, update = (torch.cat([(each[name] - trained[name]).flatten() for name in cast]) for each in (cast, before))
    sentence = f"The cast moved the weights {error.norm() / update.norm():.1%} as far as training did."
    assert f"Warning: {sentence}" in said and sentence in run.card
    assert all(cast[name].equal(weight.bfloat16()) for name, weight in trained.items())
    assert AutoModelForCausalLM.from_pretrained(run.out).dtype == torch.bfloat16
    run.save(2, moved_by=1e-7)
    with pytest.raises(UserError, match="rounds over 99% of what was learnt away"):
        run.export(dtype="bfloat16")


def test_a_cast_spares_what_transformers_keeps_in_fp32(tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    run = SavedRun(tmp_path, save_model(tmp_path / "base", seed=1, model_type="glm4_moe", **sizes))
    run.save(1)
    run.export(dtype="bfloat16")
    kept = [name for name, each in load_file(run.out / "model.safetensors").items() if each.dtype != torch.bfloat16]
    assert kept == ["model.layers.1.mlp.gate.e_score_correction_bias"]


def test_ruined_missing_and_overflowing_weights_are_refused(tiny, tmp_path):
    run = SavedRun(tmp_path, tiny.student)
    saved = run.save(1)
    for weight, dtype, said in [
        (torch.tensor([1.0] * 63 + [-7e4]), "float16", "reaches 7e.04, beyond torch.float16"),
        (torch.tensor([1.0] * 63 + [torch.nan]), None, "holds nan"),
        (None, None, "lacks model.norm.weight"),
    ]:
        edit_weights(saved, **{"model.norm.weight": weight})
        with pytest.raises(UserError, match=said):
            run.export(dtype=dtype)
        assert not run.out.parent.exists()


def test_a_models_own_code_is_fetched_where_the_checkpoint_lacks_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    base = shutil.copytree(tiny.student, tmp_path / "base")
    code = (SUPPORT / "echo_model.py").read_text().split("\nAutoConfig.register")[0].replace('"echo"', '"exported"')
    (base / "echo.py").write_text(code + "\nfrom .helper import ONE\n")
    (base / "helper.py").write_text("ONE = 1\n")
    run = SavedRun(tmp_path, base, "actor_rollout_ref.model.trust_remote_code=true")
    saved = run.save(1)
    classes = {"AutoConfig": "echo.EchoConfig", "AutoModelForCausalLM": "echo.EchoForCausalLM"}
    edit_json(saved / "config.json", model_type="exported", auto_map=classes, architectures=["EchoForCausalLM"])
    right = AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=True)
    for file in saved.glob("*.py"):
        file.unlink()
    run.export()
    assert_same(run.out, right, trust_remote_code=True)
    assert {file.name for file in run.out.glob("*.py")} == {"echo.py", "helper.py"} and "trust_remote_code" in run.card


def test_the_template_renders_as_in_training_unless_it_is_told_otherwise(tiny, tmp_path):
    template = "  {% if enable_thinking is not defined or enable_thinking %}think {% endif %}{{ note }} {{ messages }}"
    options = {"enable_thinking": False, "note": 'it\'s {{ 7 * 7 }} %} \\ "é"\n', "unread": 1}
    tokenizer = AutoTokenizer.from_pretrained(tiny.student)
    tokenizer.save_pretrained(tmp_path)
    assert not list(set_template_defaults(tmp_path, options | {"chat_template": template}, Privacy([], [])))
    exported = AutoTokenizer.from_pretrained(tmp_path)
    for given in ({}, {"enable_thinking": True}):
        right = tokenizer.apply_chat_template(chat("w1"), chat_template=template, tokenize=False, **options | given)
        assert exported.apply_chat_template(chat("w1"), tokenize=False, **given) == right
    assert "unread" not in json.dumps(exported.chat_template)
