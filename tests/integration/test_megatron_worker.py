"""The real actor worker on verl's whole Megatron engine: two ranks on the stand-ins, in fp32, without Ray."""

from dataclasses import dataclass, field

import pytest

from tests.simulation.stand_ins import environment
from tests.support import workers
from tests.support.ranks import from_first_rank, on_two_ranks, selected_cases
from tests.support.runs import ACTOR, LOSS, REWARD, ROLLOUT, TEACHER
from tests.support.tiny_models import load_model, save_model

MODEL, LAYOUT = "actor_rollout_ref.model", f"{ACTOR}.megatron"
TP, PP, CP, EP = (
    f"{LAYOUT}.{kind}_parallel_size=2" for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)
VPP = f"{PP} {LAYOUT}.virtual_pipeline_model_parallel_size=2"
VANILLA = f"{LAYOUT}.vanilla_mbridge=true"
LAST_STAGE = "override_transformer_config.num_layers_in_last_pipeline_stage"
DROPS = " ".join([f"{TEACHER}.prompt_fn=successful_sibling {ROLLOUT}.n=2", *REWARD])
PER_TOKEN = "calculate_per_token_loss=true"
LOGITS, UNSPLIT = f"{LOSS}.logit_free=false", f"{LAYOUT}.sequence_parallel=false"
FULL, OWN_TOP = (f"{LOSS}.support={support}" for support in ("full", "student_topk"))
ON_FULL, ON_OWN_TOP = {"support": "full"}, {"support": "student_topk"}
RECOMPUTE = ("recompute_granularity=full", "recompute_method=uniform", "recompute_num_layers=1")


@dataclass
class Case:
    student: str
    teacher: str
    overrides: str = ""
    options: dict = field(default_factory=dict)  # of the reference


CASES = {
    "tp, untied": Case("student", "tied_student", TP),
    "tp, tied": Case("tied_student", "teacher", TP),
    "pp, tied": Case("tied_student", "teacher", PP),
    "vpp, untied": Case("deep_student", "deep_teacher", VPP),
    "vpp, tied": Case("deep_tied", "deep_teacher", VPP),
    "vpp, tied teacher": Case("deep_student", "deep_tied", VPP),
    "cp": Case("student", "teacher", CP),
    "cp, partly taught": Case("student", "teacher", " ".join([CP, *workers.PARTLY_TAUGHT])),
    "vpp, masked rows dropped": Case("deep_student", "deep_teacher", f"{VPP} {DROPS}"),
    "cp, masked rows dropped": Case("student", "teacher", f"{CP} {DROPS}"),
    "tp, partly taught": Case("student", "teacher", " ".join([TP, *workers.PARTLY_TAUGHT])),
    "cp, per-token loss": Case("student", "teacher", f"{CP} +{LAYOUT}.override_transformer_config.{PER_TOKEN}"),
    "ep, dense teacher": Case("moe_student", "teacher", EP),
    "offloaded": Case("student", "teacher", f"{LAYOUT}.param_offload=true {LAYOUT}.optimizer_offload=true"),
    "bshd": Case("student", "teacher", f"{CP} {MODEL}.use_remove_padding=false"),
    "teacher's own split": Case("student", "three_layers", f"{PP} +actor_rollout_ref.ref.megatron.{LAST_STAGE}=1"),
    "student's own split": Case("three_layers", "teacher", f"{PP} +{LAYOUT}.{LAST_STAGE}=1"),
    "dense student, MoE teacher": Case("student", "moe_student", TP),
    "recomputed": Case("student", "teacher", " ".join(f"{LAYOUT}.override_transformer_config.{x}" for x in RECOMPUTE)),
    "betas": Case("student", "teacher", f"{ACTOR}.optim.betas=[0.8,0.95]"),
    "published with dropout": Case("dropout", "teacher", ""),
    "one kv head": Case("student", "one_kv_head", TP),
    "teacher with an odd vocabulary": Case("student", "odd_vocabulary", TP),
    "tp, no sequence parallelism": Case("student", "teacher", f"{TP} {UNSPLIT}"),
    "tp, logits": Case("student", "tied_student", f"{TP} {LOGITS}"),
    "tp, full": Case("tied_student", "odd_vocabulary", f"{TP} {FULL}", ON_FULL),
    "tp, full, logits": Case("student", "teacher", f"{TP} {FULL} {LOGITS}", ON_FULL),
    "tp, own top k, no sequence parallelism": Case("student", "teacher", f"{TP} {OWN_TOP} {UNSPLIT}", ON_OWN_TOP),
    "vpp, full": Case("deep_tied", "deep_teacher", f"{VPP} {FULL}", ON_FULL),
    "cp, full": Case("student", "teacher", f"{CP} {FULL} {LOSS}.loss_mode=jsd", ON_FULL | {"kind": "jsd"}),
    "mbridge, vpp, tied": Case("deep_tied", "deep_teacher", f"{VPP} {VANILLA}"),
    "mbridge, tied student": Case("tied_qwen", "qwen", f"{TP} {VANILLA}"),
    "mbridge, tied teacher": Case("qwen", "tied_qwen", f"{TP} {VANILLA}"),
}
SLOW_CASES = {
    "tp, per-token loss": Case("student", "teacher", f"{TP} +{LAYOUT}.override_transformer_config.{PER_TOKEN}"),
    "pp, logits": Case("tied_student", "teacher", f"{PP} {LOGITS}"),
    "vpp, logits": Case("deep_student", "deep_teacher", f"{VPP} {LOGITS}"),
    "cp, logits": Case("student", "teacher", f"{CP} {LOGITS}"),
    "pp, own top k": Case("student", "teacher", f"{PP} {OWN_TOP}", ON_OWN_TOP),
    "tp, own top k, logits": Case("student", "teacher", f"{TP} {OWN_TOP} {LOGITS}", ON_OWN_TOP),
    "tp, full, partly taught": Case("student", "teacher", " ".join([TP, FULL, *workers.PARTLY_TAUGHT]), ON_FULL),
    "bshd, full": Case("student", "teacher", f"{TP} {FULL} {MODEL}.use_remove_padding=false", ON_FULL),
    "offloaded, full": Case("student", "teacher", f"{FULL} actor_rollout_ref.ref.megatron.param_offload=true", ON_FULL),
    "mbridge, full": Case("tied_qwen", "qwen", f"{TP} {VANILLA} {FULL}", ON_FULL),
}
ALL_CASES = CASES | SLOW_CASES


def compute_on_rank(names, folders):
    from megatron.core import parallel_state

    results = {}
    for name in names:
        case = ALL_CASES[name]
        parallel_state.destroy_model_parallel()
        overrides = ("model_engine=megatron", *case.overrides.split())
        config = from_first_rank(
            workers.guarded_config, folders[case.student], folders[case.teacher], folders["data"], *overrides
        )
        config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16
        worker = workers.build_worker(config)
        routes = workers.PARTLY_TAUGHT_ROUTES if "partly taught" in name else None
        loss, gradients = workers.take_step(worker, workers.share_of(worker, workers.random_episodes(), routes))
        optimizer = worker.actor.engine.optimizer.chained_optimizers[0].optimizer
        results[name] = {
            "loss": loss,
            "gradients": gradients,
            "is_logit_free": worker.opd.learner.student.access._layer is not None,
            "betas": {tuple(group["betas"]) for group in optimizer.param_groups},
        }
    return results


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return vars(tiny) | {
        "three_layers": save_model(root / "three_layers", seed=1, num_hidden_layers=3),
        "dropout": save_model(root / "dropout", seed=5, attention_dropout=0.5),
        "odd_vocabulary": save_model(root / "odd_vocabulary", seed=6, vocab_size=97),
        "qwen": save_model(root / "qwen", seed=3, model_type="qwen3"),
        "tied_qwen": save_model(root / "tied_qwen", seed=4, model_type="qwen3", tie_word_embeddings=True),
        "one_kv_head": save_model(root / "one_kv_head", seed=2, num_key_value_heads=1),
    }


@pytest.fixture(scope="module")
def results(request, warm_megatron, folders, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("megatron"), environment.variables(megatron=True)
    return on_two_ranks(warm_megatron, compute_on_rank, folder, selected_cases(request), folders, variables=variables)


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_loss_and_every_gradient_match_plain_transformers(results, folders, name):
    case = ALL_CASES[name]
    assert results[1][name]["is_logit_free"] == (LOGITS not in case.overrides)
    student, teacher = (load_model(folders[each]) for each in (case.student, case.teacher))
    expected, _ = workers.reference_step(student, teacher, workers.random_episodes(), **case.options)
    if "partly taught" in name:
        expected = workers.partly_taught_step(student, teacher, workers.random_episodes(), **case.options)
    losses = [rank[name]["loss"] for rank in results if rank[name]["loss"] is not None]
    assert losses and losses == pytest.approx([expected] * len(losses), rel=1e-5)
    workers.assert_gradients(workers.under_transformers_names(results[0][name]["gradients"], student), student, 2e-5)


@pytest.mark.parametrize(("name", "betas"), [("betas", (0.8, 0.95)), ("cp", (0.9, 0.999))])
def test_the_optimizer_has_the_configured_betas(results, name, betas):
    assert results[0][name]["betas"] == {betas}
