import copy
import functools
import json
from types import SimpleNamespace

import pytest

from tests.support import tiny_models as make
from tests.support.configs import config_with
from tests.support.runs import TEACHER, TINY
from verl_opd.config.guards import apply_guards
from verl_opd.integration.launch.inspector import VerlInspector


@pytest.fixture(scope="session")
def files(tiny, tmp_path_factory):
    """Paths that overrides name as {placeholders}."""
    root = tmp_path_factory.mktemp("guard_files")
    (root / "empty").mkdir()
    (root / "broken.parquet").write_text("not parquet")
    (root / "plain.jsonl").write_text(json.dumps({"prompt": "w1 w2"}))
    answers = [{"ground_truth": "1"}] * 8
    paths = {
        "other_words": make.save_model(root / "other_words", 1, words=make.WORDS[::-1]),
        "short": make.save_model(root / "short", 1, max_position_embeddings=40),
        "deep": make.save_model(root / "deep", 1, num_hidden_layers=3),
        "odd_vocabulary": make.save_model(root / "odd_vocabulary", 1, vocab_size=97),
        "three_kv_heads": make.save_model(root / "kv", 1, hidden_size=96, num_attention_heads=6, num_key_value_heads=3),
        "qwen3_5": make.save_model(root / "qwen3_5", 1, model_type="qwen3_5_text"),
        "capped": make.save_model(root / "capped", 1, model_type="gemma2", final_logit_softcapping=2.0),
        "scaled": make.save_model(root / "scaled", 1, model_type="granite", logits_scaling=2.0),
        "biased": make.save_model(root / "biased", 1, model_type="phi"),
        "dropout": make.save_model(root / "dropout", 1, attention_dropout=0.1),
        "other_template": make.save_model(root / "other_template", 1, chat_template="w1 " + make.CHAT_TEMPLATE),
        "dollar_template": make.save_model(root / "dollar", 1, chat_template="${{ 1 }} " + make.CHAT_TEMPLATE),
        "no_weights": make.save_model(root / "no_weights", 1),
        "answered": make.save_prompts(
            root / "answered.parquet", tiny.prompts, reward_model=answers, data_source=["openai/gsm8k"] * 8
        ),
        "routed": make.save_prompts(
            root / "routed.parquet", tiny.prompts, reward_model=answers, data_source=["a", "b"] * 4
        ),
        "hinted": make.save_prompts(
            root / "hinted.parquet", tiny.prompts, hint=["w1 " * 300] * 8, partial=["w1", None] * 4
        ),
        "pictured": make.save_prompts(root / "pictured.parquet", tiny.prompts, images=[["a.png"]] * 8),
    }
    (root / "no_weights" / "model.safetensors").unlink()
    return vars(tiny) | paths | {"root": str(root)}


@pytest.fixture(scope="session")
def inspector():
    """verl's own, reading each model once."""
    real = VerlInspector()
    read = functools.cache(lambda model: VerlInspector.read_model(real, json.loads(model)))

    def read_model(model):
        cached = read(json.dumps(model))
        return type(cached)(**vars(cached) | {"tokenizer": copy.copy(cached.tokenizer)})

    real.read_model = read_model
    return real


@pytest.fixture
def guard(files, inspector):
    def run(*overrides, hardware="cpu", launching=True):
        base = ["algorithm=opd", *([f"hardware={hardware}"] if hardware else []), *TINY]
        base += [
            "actor_rollout_ref.model.path={student}",
            f"{TEACHER}.model_path={{teacher}}",
            "data.train_files={answered}",
        ]
        config = config_with(*(override.format(**files) for override in (*base, *overrides)))
        return SimpleNamespace(**vars(apply_guards(config, inspector, launching)))

    return run
