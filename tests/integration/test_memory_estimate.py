"""The estimate against the bytes that the real worker holds on the second device, in bf16. -rP prints both."""

import pytest

from tests.simulation.stand_ins import environment
from tests.support import reference, workers
from tests.support.ranks import on_ranks
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import save_gentle_model

MODEL = "actor_rollout_ref.model"
BF16 = [f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
RECOMPUTING, LORA = f"{MODEL}.enable_gradient_checkpointing=true", f"{MODEL}.lora_rank=16"
OFFLOAD = f"{ACTOR}.fsdp_config.param_offload=true {ACTOR}.fsdp_config.optimizer_offload=true"
PROMPT, ROWS = 32, 2  # of each rank


def estimated_and_counted(cases, models, data, ranks):
    """For each case and phase. The second step counts, since the first makes the optimizer's state."""
    import gc

    from stand_ins.device import memory

    from verl_opd.config.memory.estimate import estimate
    from verl_opd.config.memory.shapes import shape_of
    from verl_opd.config.spec import spec_of
    from verl_opd.integration.launch.inspector import VerlInspector

    def peak_of(phase, batch):
        memory["peak"] = memory["in_use"]
        phase(batch)
        return memory["peak"] - before

    student, teacher = (shape_of(VerlInspector().read_model({"path": path}).skeleton()) for path in models)
    results = []
    for length, overrides in cases:
        sizes = f"data.max_response_length={length - PROMPT}", f"{ACTOR}.ppo_max_token_len_per_gpu={length}"
        batch = f"trainer.n_gpus_per_node={ranks}", f"data.train_batch_size={ROWS * ranks}", f"{LOSS}.topk=64"
        config = workers.guarded_config(*models, data, *BF16, *sizes, *batch, *overrides.split())
        spec = spec_of(config)
        found = estimate(
            config,
            spec.objective,
            spec.teachers,
            (student, spec.student),
            {"teacher_model": (teacher, spec.teacher_models[0])},
        )
        gc.collect()
        before = memory["in_use"]
        worker = workers.build_worker(config)
        rows = [reference.Episode([5] * PROMPT, [6] * size, [1] * size) for size in [length - PROMPT] * ROWS * ranks]
        for these in (workers.random_episodes([(2, 2)] * ROWS * ranks), rows):
            scoring = peak_of(worker.score_with_teachers, workers.share_of(worker, these))
            update = peak_of(worker.update_actor, workers.share_of(worker, these))
        results.append({"teacher": (found.teacher, scoring), "update": (found.update, update)})
        del worker
    return results


def assert_within_a_quarter(cases, models, data, ranks, python, folder):
    variables = environment.variables(megatron=False, bf16=True)
    results = on_ranks(ranks, python, estimated_and_counted, folder, cases, models, data, ranks, variables=variables)[0]
    ratios = {}
    for case, phases in zip(cases, results, strict=True):
        for phase, (estimated, counted) in phases.items():
            print(f"{case}, {phase}: {estimated / 2**20:,.0f} MiB estimated, {counted / 2**20:,.0f} counted")
            ratios[case, phase] = estimated / counted
    assert ratios == dict.fromkeys(ratios, pytest.approx(1, abs=0.25))


def test_small_models(tiny, warm, tmp_path):
    sizes = {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 768, "max_position_embeddings": 512}
    sizes |= {"vocab_size": 8192}
    models = [save_gentle_model(tmp_path / str(seed), seed, **sizes) for seed in (1, 2)]
    assert_within_a_quarter([(256, ""), (256, f"{RECOMPUTING} {LORA}")], models, tiny.data, 1, warm, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, [(128, ""), (512, ""), (512, LORA), (512, f"{RECOMPUTING} {OFFLOAD}")]),
        (
            2,
            [
                (128, ""),
                (512, RECOMPUTING),
                (512, LORA),
                (512, f"{LOSS}.logit_free=false {TEACHER}.max_token_len_per_gpu=512"),
            ],
        ),
    ],
    ids=["one rank", "two ranks"],
)
def test_smollm2(tiny, warm, tmp_path, monkeypatch, ranks, cases):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from huggingface_hub import try_to_load_from_cache

    models = [try_to_load_from_cache(name, "config.json").removesuffix("/config.json") for name in SMOLLM2]
    assert_within_a_quarter(cases, models, tiny.data, ranks, warm, tmp_path)
