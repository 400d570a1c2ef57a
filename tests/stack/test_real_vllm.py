"""Real vLLM, on a CPU: as a teacher behind a URL, as verl's rollout server, and in verl's teacher pool."""

import tempfile
import threading
from contextlib import nullcontext

import psutil
import pytest

from tests.e2e import test_eval as evaluation
from tests.e2e.test_generate import PROMPTS, answers_in, greedy_answers, start_generate
from tests.e2e.test_policy_gradients import LEARN, REWARD, change
from tests.e2e.test_teachers import greedy_episodes
from tests.support import reference
from tests.support.byte_models import texts
from tests.support.given_data import save_answered
from tests.support.runs import ACTOR, GREEDY, ROLLOUT, TEACHER, TINY, added_teacher
from tests.support.selftests import Selftest
from tests.support.tiny_models import load_adapted, load_model, save_adapter, save_prompts
from tests.support.vllm_server import CPU_ENVIRONMENT, serve_vllm

pytestmark = pytest.mark.stack
ENGINE = {"enforce_eager": "true", "max_model_len": 128, "max_num_batched_tokens": 512, "max_num_seqs": 32}


@pytest.fixture
def vllm_everywhere(tiny, tmp_path):
    """vLLM rollouts. Half of the prompts go to a colocated teacher, and half to the same model in a vLLM pool."""
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=["near", "pooled"] * 4)
    pool = ENGINE | {"enable_sleep_mode": "false", "free_cache_engine": "false"}

    def overrides(teacher):
        return (
            f"data.train_files={data}",
            f"data.val_files={data}",
            f"{ROLLOUT}.name=vllm",
            f"{ROLLOUT}.load_format=dummy",  # so that the weights can only have come from the trainer
            *(f"{ROLLOUT}.{key}={value}" for key, value in ENGINE.items()),
            f"+{ROLLOUT}.enable_sleep_mode=false",
            f"{ROLLOUT}.free_cache_engine=false",
            f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=16",
            f"{TEACHER}.model_path={teacher}",
            f"{TEACHER}.key=near",
            *added_teacher("pooled", model_path=teacher, placement="pool"),
            *added_teacher("pooled.inference", **pool),
        )

    return overrides


def right_first_step(tiny, teacher):
    student = load_model(tiny.student)
    return reference.distillation_step(student, load_model(teacher), greedy_episodes(student, tiny.prompts))


def test_a_teacher_behind_vllm_serve_agrees_with_the_colocated_one(train, tiny, tmp_path):
    prompts = tiny.prompts[:4] * 2
    data = save_prompts(tmp_path / "twice.parquet", prompts, data_source=["near"] * 4 + ["far"] * 4)
    with serve_vllm(tiny.teacher, "--api-key=secret-4711", "--served-model-name=big") as url:
        far = added_teacher("far", model_path=tiny.teacher, url=url, served_model_name="big", api_key_env="FAR_KEY")
        overrides = ("algorithm=opd", f"data.train_files={data}", f"{TEACHER}.key=near", *far, GREEDY)
        run = train(*overrides, env={"FAR_KEY": "secret-4711"})
    assert "(vllm, by /inference/v1/generate)" in run.log
    for name in ("topk_reverse_kl", "sampled_reverse_kl"):
        served, colocated = (run.curve(f"teacher/{teacher}/{name}")[0] for teacher in ("far", "teacher_model"))
        print(f"{name}: {abs(served / colocated - 1):.1e}")
        assert served == pytest.approx(colocated, rel=1e-4)
    student = load_model(tiny.student)
    right = reference.distillation_step(student, load_model(tiny.teacher), greedy_episodes(student, prompts))
    assert run.first_step == pytest.approx(right, rel=1e-4)


def test_another_tokenizer_on_vllm_agrees_with_the_colocated_teacher(train, spellers, vllm_everywhere, tmp_path):
    data = save_prompts(tmp_path / "thrice.parquet", texts(3, 0) * 3, data_source=sorted(["near", "far", "pooled"] * 3))
    with serve_vllm(spellers["digits"]) as url:
        run = train(
            *("algorithm=opd", *vllm_everywhere(spellers["digits"]), GREEDY, "data.train_batch_size=9"),
            *(f"actor_rollout_ref.model.path={spellers['student']}", f"data.train_files={data}"),
            *added_teacher("far", model_path=spellers["digits"], url=url),
            env=CPU_ENVIRONMENT,
        )
    for name in ("topk_reverse_kl", "sampled_reverse_kl"):
        colocated, *served = (run.curve(f"teacher/{its}/{name}")[0] for its in ("teacher_model", "far", "pooled"))
        print(name, colocated, served)
        assert served == pytest.approx([colocated] * 2, rel=1e-4)


def test_opd_with_vllm_rollouts_and_both_teachers(train, tiny, vllm_everywhere):
    overrides = (*vllm_everywhere(tiny.steady_teacher), *LEARN, f"{ROLLOUT}.n=1", GREEDY)
    run = train(
        "algorithm=opd", *overrides, "trainer.val_before_train=true", "trainer.test_freq=6", env=CPU_ENVIRONMENT
    )
    assert run.first_step == pytest.approx(right_first_step(tiny, tiny.steady_teacher), rel=1e-4)
    assert all(change(run.curve(f"teacher/{name}/topk_reverse_kl")) < 0 for name in ("teacher_model", "pooled"))
    assert run.curve("val-aux/teacher_kl")[0] == pytest.approx(run.first_step[0], rel=1e-4)


def test_opd_grpo_with_vllm_rollouts_and_both_teachers(train, tiny, vllm_everywhere):
    run = train("algorithm=opd_grpo", *vllm_everywhere(tiny.steady_teacher), *REWARD, *LEARN, env=CPU_ENVIRONMENT)
    assert all(change(run.curve(f"teacher/{name}/sampled_reverse_kl")) < -0.1 for name in ("teacher_model", "pooled"))
    assert max(run.curve("training/rollout_probs_diff_max")) < 1e-3  # the rollouts follow the weights
    assert sum(run.curve("training/teacher_failures")) == 0


@pytest.mark.parametrize("kind", ["use_rslora", "use_dora"], ids=["as an adapter", "merged"])
def test_vllm_follows_an_adapter_and_reports_log_probs_from_before_its_cut(
    train, tiny, vllm_everywhere, tmp_path, kind
):
    adapter = save_adapter(tmp_path / "adapter", tiny.student, **{kind: True})
    cut = (f"{ROLLOUT}.top_p=0.7", f"{ROLLOUT}.top_k=20", "algorithm.rollout_correction.rollout_is=token")
    overrides = (*vllm_everywhere(tiny.teacher), f"actor_rollout_ref.model.lora_adapter_path={adapter}", *cut)
    run = train(
        "algorithm=opd", *overrides, f"{ACTOR}.optim.lr=1e-2", "trainer.total_training_steps=2", env=CPU_ENVIRONMENT
    )
    right = reference.distillation_step(
        load_adapted(tiny.student, adapter), load_model(tiny.teacher), run.first_episodes
    )
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.curve("rollout_corr/rollout_is_mean") == pytest.approx([1, 1], abs=1e-4)
    assert max(run.curve("training/rollout_probs_diff_max")) < 1e-4


@pytest.mark.parametrize("where", ["url", "engines"])
def test_generate_writes_the_teachers_greedy_answers(tiny, tmp_path, where):
    data, output = save_prompts(tmp_path / "prompts.parquet", PROMPTS), tmp_path / "out.parquet"
    overrides = [f"{TEACHER}.model_path={tiny.student}", f"data.train_files={data}", f"{ROLLOUT}.name=vllm"]
    overrides += [f"{ROLLOUT}.{key}={value}" for key, value in ENGINE.items()]
    overrides += [f"+{ROLLOUT}.enable_sleep_mode=false", f"{ROLLOUT}.free_cache_engine=false"]
    with serve_vllm(tiny.student) if where == "url" else nullcontext("null") as url:
        assert start_generate(output, *overrides, f"{TEACHER}.url={url}", env=CPU_ENVIRONMENT).wait(900) == 0
    assert [(text.strip(), stopped) for text, stopped in answers_in(output)] == greedy_answers(tiny.student, PROMPTS)[1]


def test_vllm_rests_through_the_given_steps_and_wakes_with_the_latest_weights(train, tiny, vllm_everywhere, tmp_path):
    data = save_answered(tmp_path / "answered.parquet", tiny.prompts, data_source=["near", "pooled"] * 4)
    stages = ("distillation.off_policy.share=1", "distillation.off_policy.steps=2", "trainer.total_training_steps=3")
    overrides = (*vllm_everywhere(tiny.teacher), f"data.train_files={data}", f"{ACTOR}.optim.lr=1e-2", GREEDY)
    run = train("algorithm=opd", *overrides, *stages, "trainer.save_freq=2", env=CPU_ENVIRONMENT)
    student = load_model(run.folder / "global_step_2" / "actor" / "huggingface")
    right, _ = reference.distillation_step(student, load_model(tiny.teacher), greedy_episodes(student, tiny.prompts))
    assert run.updates_and_sends == "sUUsUs" and run.curve("on_policy/loss") == pytest.approx([right], rel=1e-4)


def test_eval_runs_one_vllm_after_another_and_a_served_teacher(tiny, tmp_path):
    prompts, sources, folder = evaluation.PROMPTS, evaluation.SOURCES, tmp_path / "run"
    data = save_prompts(tmp_path / "val.parquet", prompts, data_source=sources)
    overrides = ["algorithm=opd", *TINY, *REWARD, f"data.train_files={data}", f"data.val_files={data}"]
    overrides += [f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"]
    overrides += [f"{ROLLOUT}.name=vllm", *(f"{ROLLOUT}.{key}={value}" for key, value in ENGINE.items())]
    overrides += [f"+{ROLLOUT}.enable_sleep_mode=false", f"{ROLLOUT}.free_cache_engine=false", f"{TEACHER}.key=a"]

    def engines():
        return {each.pid for each in psutil.process_iter(["cmdline"]) if "EngineCore" in str(each.info["cmdline"])}

    def count_the_commands_engines(ignored):
        while not finished.wait(0.5):
            at_once.append(len(engines() - ignored))

    at_once, finished = [], threading.Event()
    with serve_vllm(tiny.deep_teacher) as url:
        served = added_teacher("b", model_path=tiny.deep_teacher, url=url)
        threading.Thread(target=count_the_commands_engines, args=(engines(),), daemon=True).start()
        try:
            result = evaluation.run_eval(folder, *overrides, *served, env=CPU_ENVIRONMENT)
        finally:
            finished.set()
    assert max(at_once) == 1  # on a GPU, an engine that outlived its model's turn would hold the card
    for name, model, rows in (
        ("base", tiny.student, slice(None)),
        ("teacher_model", tiny.teacher, slice(8)),
        ("b", tiny.deep_teacher, slice(8, None)),
    ):
        expected = evaluation.greedy(load_model(model), model, prompts[rows])
        evaluation.assert_scores(folder, result, name, expected, sources[rows])


def test_the_selftest_passes_with_vllm_rollouts_and_a_vllm_pool(tmp_path):
    engines = ROLLOUT, f"{TEACHER}.inference"
    settings = {"enforce_eager": "true", "enable_sleep_mode": "false", "free_cache_engine": "false"}
    overrides = [f"++{engine}.{key}={value}" for engine in engines for key, value in settings.items()]
    overrides += [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.load_format=dummy", f"{TEACHER}.placement=pool"]
    overrides += [f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=16"]
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        run = Selftest(tmp_path, temporary, ["hardware=cpu", *overrides], env=CPU_ENVIRONMENT).wait()
        assert "vllm rollouts" in run.output and {"sampler weights", "resumed sampler"} <= run.checks("ok")
        run.assert_nothing_is_left()
