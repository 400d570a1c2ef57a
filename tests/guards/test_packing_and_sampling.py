"""How the guards choose a layout of samples, an attention, and the sampler's log-probs."""

import json
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support import tiny_models as make
from tests.support.families import FAMILIES, save_family
from tests.support.runs import ACTOR, LOSS, ROLLOUT, SUPPORT, TEACHER
from verl_opd.config.guards import apply_guards
from verl_opd.config.guards.findings import Refused
from verl_opd.config.spec import spec_of

MODEL = "actor_rollout_ref.model"
PACKING = f"{MODEL}.use_remove_padding"
LEAKS = "a packed sample depends on the one before it"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), "LFM2")


def layouts(config):
    spec = spec_of(config)
    return [model.packing for model in (spec.student, *spec.teacher_models)]


def test_each_model_gets_its_own_layout_and_a_stored_config_gets_the_same(guard, hybrid, inspector):
    guarded = guard(f"{TEACHER}.model_path={hybrid}")
    assert "samples are packed, since they do not affect each other" in guarded.plan
    assert f"samples are sorted by length and padded, since {LEAKS}" in guarded.plan
    assert (
        layouts(guarded.config) == layouts(apply_guards(guarded.asked, inspector, True).config) == ["packed", "padded"]
    )
    assert layouts(guard(f"{MODEL}.path={hybrid}").config) == ["padded", "packed"]
    assert layouts(guard(f"{PACKING}=false").config) == ["padded", "padded"]


@pytest.mark.parametrize("key", [f"{MODEL}.path", f"{TEACHER}.model_path"])
def test_packing_cannot_be_forced(guard, hybrid, key):
    with pytest.raises(Refused, match=f"{PACKING}=true packs .* {key}={hybrid} {LEAKS}. Set {PACKING}=auto"):
        guard(f"{key}={hybrid}", f"{PACKING}=true")
    with pytest.raises(Refused, match=f"needs packed samples, but with {key}={hybrid} {LEAKS}"):
        guard(f"{key}={hybrid}", f"{ACTOR}.ulysses_sequence_parallel_size=2", hardware=None, launching=False)


def test_attention_in_chunks_of_the_packed_row_is_found_however_long_they_are(guard, tmp_path):
    settings = {"model_type": "llama4_text", "intermediate_size_mlp": 64, "num_local_experts": 2}
    assert LEAKS in guard(f"{MODEL}.path={make.save_model(tmp_path, 1, attention_chunk_size=8192, **settings)}").plan


def test_a_teacher_on_a_server_does_not_stand_in_the_way(guard, hybrid):
    guarded = guard(f"{TEACHER}.model_path={hybrid}", f"{TEACHER}.placement=pool", f"{PACKING}=true")
    assert layouts(guarded.config) == ["packed", None]


def test_a_model_with_code_of_its_own_is_tried_too(guard, tmp_path, monkeypatch):
    folder = make.save_model(tmp_path / "own", seed=1)
    code = (SUPPORT / "echo_model.py").read_text().split("\nAutoConfig.register")[0].replace('"echo"', '"own_echo"')
    (tmp_path / "own" / "echo.py").write_text(code)
    classes = {"AutoConfig": "echo.EchoConfig", "AutoModelForCausalLM": "echo.EchoForCausalLM"}
    config = json.loads((tmp_path / "own" / "config.json").read_text())
    config |= {"model_type": "own_echo", "auto_map": classes, "architectures": ["EchoForCausalLM"]}
    (tmp_path / "own" / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert LEAKS in guard(f"{MODEL}.path={folder}", f"{MODEL}.trust_remote_code=true").plan


def test_a_model_that_cannot_be_tried_is_padded_even_if_packing_is_asked_for(guard, tmp_path, monkeypatch):
    def needs_a_gpu(*arguments):
        raise RuntimeError("Expected x.is_cuda() to be true")

    monkeypatch.setattr("transformers.models.olmo2.modeling_olmo2.Olmo2MLP.forward", needs_a_gpu)
    guarded = guard(f"{MODEL}.path={save_family(tmp_path, 'OLMo 2', rms_norm_eps=3e-5)}", f"{PACKING}=true")
    assert f"{PACKING}=false: its code cannot be tried on a CPU (Expected x.is_cuda() to be true)" in guarded.plan


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_hybrid_that_verl_tells_where_samples_end_is_packed_if_it_heeds_that(guard, tmp_path, monkeypatch, layout):
    """verl splits the samples itself, unless the function for the recurrence seems to take their boundaries."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as code

    def strict(*states, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        return stock(*states, g=g, beta=beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

    def deaf(*states, cu_seqlens=None, **options):
        return strict(*states, **options)

    stock = code.torch_chunk_gated_delta_rule
    monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", strict if layout == "packed" else deaf)
    text = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": make.VOCAB_SIZE}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text | FAMILIES["Qwen3.5, text only"][1], vision_config=vision)
    config.tested_as = layout  # the guards remember what they found for a config
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path)
    make.make_tokenizer().save_pretrained(tmp_path)
    forward = type(model).forward
    assert layouts(guard(f"{MODEL}.path={tmp_path}").config) == [layout, "packed"]
    assert type(model).forward is forward


def test_an_attention_that_drops_the_cap_is_replaced_for_that_model_alone(guard, tmp_path):
    guarded = guard(f"{MODEL}.path={save_family(tmp_path, 'Gemma 2')}")
    assert "eager attention, since sdpa drops its attention's cap" in guarded.plan
    assert [model.attention for model in spec_of(guarded.config).teacher_models] == ["sdpa"]


@pytest.fixture
def plan_on_a_gpu(guard, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return lambda *overrides: guard("trainer.gpu_memory_gb=80", *overrides, hardware=None, launching=False)


def test_a_gpu_without_flash_attn_gets_sdpa_and_padding(plan_on_a_gpu, tmp_path):
    guarded = plan_on_a_gpu(f"{TEACHER}.model_path={save_family(tmp_path, 'Gemma 2')}")
    assert "sdpa attention, since flash-attn is not installed; samples are sorted by length" in guarded.plan
    assert "eager attention, since flash-attn is not installed and sdpa drops" in guarded.plan
    model = guarded.config.actor_rollout_ref.model
    assert (model.override_config.attn_implementation, model.use_remove_padding) == ("sdpa", False)
    assert layouts(guarded.config) == ["padded", "padded"]
    assert "attn_implementation" not in guarded.asked.actor_rollout_ref.model.override_config
    assert layouts(plan_on_a_gpu(f"{PACKING}=true").config) == ["packed", "packed"]


def test_a_gpu_with_flash_attn_keeps_it(plan_on_a_gpu, monkeypatch):
    monkeypatch.setattr("verl_opd.config.guards.model_rules._has_flash_attn", lambda: True)
    guarded = plan_on_a_gpu()
    assert layouts(guarded.config) == ["packed", "packed"] and "flash-attn" not in guarded.plan
    assert spec_of(guarded.config).student.attention == "flash_attention_2"


def test_a_check_far_from_the_gpus_plans_for_flash_attn_and_says_so(guard):
    guarded = guard(hardware=None, launching=False)
    assert layouts(guarded.config) == ["packed", "packed"] and "a launch without it uses sdpa" in guarded.plan


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (f"{ACTOR}.ulysses_sequence_parallel_size=2", "parallel_size=2 needs flash-attn, which is not installed"),
        ("critic.enable=true", "verl loads a critic only with flash-attn"),
    ],
)
def test_what_cannot_run_without_flash_attn_is_refused(guard, setting, cause):
    with pytest.raises(Refused, match=cause):
        guard(setting, hardware=None)


def test_ulysses_is_refused_beside_a_teacher_with_no_flash_attention(guard, tmp_path):
    teacher = make.save_model(tmp_path, seed=1, model_type="doge")
    with pytest.raises(Refused, match="silently wrong with attn_implementation=sdpa"):
        guard(f"{TEACHER}.model_path={teacher}", f"{ACTOR}.ulysses_sequence_parallel_size=2", hardware=None)


def test_trying_a_model_leaves_the_random_state_alone(guard, tmp_path):
    folder = save_family(tmp_path, "GPT-NeoX")
    state = torch.get_rng_state()
    guard(f"{MODEL}.path={folder}")
    assert torch.equal(state, torch.get_rng_state())


WEIGHTS = "algorithm.rollout_correction.rollout_is=token"
TOP_P, TOP_K, COOL = f"{ROLLOUT}.top_p=0.7", f"{ROLLOUT}.top_k=20", f"{ROLLOUT}.temperature=0.6"


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        (f"{WEIGHTS} {COOL}", "processed_logprobs"),
        (f"{WEIGHTS} {TOP_P}", "raw_logprobs"),
        (TOP_K, "raw_logprobs"),
        (f"{WEIGHTS} {ROLLOUT}.agent.agent_loop_config_path=loops.yaml", "raw_logprobs"),
        (f"{WEIGHTS} {TOP_P} {COOL} {ROLLOUT}.name=sglang", "processed_logprobs"),
        (f"{WEIGHTS} {TOP_P} {COOL} hardware=cpu", "tempered_logprobs"),
        (f"{TOP_P} {COOL}", "processed_logprobs"),
    ],
)
def test_the_sampler_reports_its_distribution_before_any_cut(guard, overrides, mode):
    config = guard(*overrides.split(), hardware=None, launching=False).config
    assert config.actor_rollout_ref.rollout.logprobs_mode == mode


@pytest.mark.parametrize(
    "correction",
    [
        WEIGHTS,
        "algorithm.seq_logprob_error_threshold=1.05",
        "algorithm.rollout_correction.bypass_mode=true",
        "trainer.v1.trainer_mode=colocate_async",
    ],
)
def test_a_correction_is_refused_where_vllm_cannot_give_that(guard, correction):
    with pytest.raises(Refused, match=f"before top_p and top_k, .* Set {ROLLOUT}.top_p=1 and {ROLLOUT}.top_k=-1"):
        guard(correction, TOP_P, TOP_K, COOL, hardware=None, launching=False)


def test_min_p_is_no_key_of_verls_and_is_refused(guard):
    with pytest.raises(Refused, match="min_p"):
        guard(WEIGHTS, f"+{ROLLOUT}.min_p=0.1")


@pytest.mark.parametrize("start", ["", "\n", "{{ bos_token }}"])
def test_a_borrowed_template_writes_the_teachers_own_tokens(guard, tmp_path, start):
    template = start + make.CHAT_TEMPLATE.replace("<end>", "{{ eos_token }}")
    teacher = make.save_model(tmp_path, seed=3, chat_template=template)
    guarded = guard(f"{MODEL}.path={{base_student}}", f"{TEACHER}.model_path={teacher}")
    student = make.make_tokenizer(make.BASE_STOP, guarded.config.actor_rollout_ref.model.custom_chat_template)
    student_reads, teacher_reads = (
        tokenizer.apply_chat_template(make.chat("w1"), tokenize=False)
        for tokenizer in (student, AutoTokenizer.from_pretrained(teacher))
    )
    assert student_reads == teacher_reads and "<end>" in student_reads and "templates differ" not in guarded.plan


def test_the_whole_vocabulary_needs_every_stop_on_both_sides(guard, tmp_path):
    with pytest.raises(Refused, match="has the stop id 96"):
        guard(f"{TEACHER}.model_path={make.save_model_with_new_stop(tmp_path, seed=3)}", f"{LOSS}.support=full")


@pytest.mark.parametrize("name", ["FromPandas", "FromAList", "WithMadeUpRows"])
def test_a_data_set_class_of_the_users_is_taken_as_it_is(guard, name):
    own = (f"data.custom_cls.path={SUPPORT}/own_data_sets.py", f"data.custom_cls.name={name}")
    assert "8 prompts" in guard(*own, "data.train_files={data}", f"{TEACHER}.prompt_key=hint").plan
    with pytest.raises(Refused, match="has 8 prompts, but one batch is"):
        guard(*own, "data.train_batch_size=9")
