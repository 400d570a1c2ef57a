"""Other families, adapters, stop tokens and cut samplers through `main_ppo`."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import reference
from tests.support.exports import assert_exports
from tests.support.families import save_family
from tests.support.runs import ACTOR, ENDLESS, GREEDY, LOSS, RESPONSE_LENGTH, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.tiny_models import (
    CHAT_STOP,
    NEW_STOP,
    load_adapted,
    load_model,
    prompt_ids,
    save_adapter,
    save_model,
    save_model_with_new_stop,
    save_prompts,
)

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

MODEL = "actor_rollout_ref.model"


def exported(run, step):
    return AutoModelForCausalLM.from_pretrained(run.folder / f"global_step_{step}" / "actor" / "huggingface")


@pytest.fixture(scope="module")
def hybrid_run(train, tiny, tmp_path_factory):
    """A hybrid MoE goes on with its adapter, under `top_p`, on a data set class of the user's."""
    root = tmp_path_factory.mktemp("hybrid")
    student, teacher = save_family(root / "student", "Qwen3-Next"), save_family(root / "teacher", "LFM2", seed=1)
    adapters = save_adapter(root / "ours", student), save_adapter(root / "theirs", teacher, use_rslora=True)
    run = train(
        "algorithm=opd",
        f"{MODEL}.path={student}",
        f"{MODEL}.lora_adapter_path={adapters[0]}",
        f"{TEACHER}.model_path={teacher}",
        f"{TEACHER}.adapter_path={adapters[1]}",
        f"data.custom_cls.path={SUPPORT}/own_data_sets.py",
        "data.custom_cls.name=FromPandas",
        f"data.val_files={tiny.data}",
        f"{ROLLOUT}.top_p=0.7",
        f"{ROLLOUT}.temperature=0.8",
        "algorithm.rollout_correction.rollout_is=token",
        "algorithm.seq_logprob_error_threshold=1.05",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.kl_loss_coef=1e-9",
        f"{ACTOR}.optim.lr=3e-3",
        "trainer.total_training_steps=2",
        "trainer.test_freq=2",
    )
    return run, load_adapted(student, adapters[0]), load_adapted(teacher, adapters[1])


def test_a_hybrids_first_step_is_that_of_unpacked_samples(hybrid_run):
    run, student, teacher = hybrid_run
    right = reference.distillation_step(student, teacher, run.first_episodes, temperature=0.8)
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.log.count("sorted by length and padded") == 2


def test_under_top_p_the_weights_are_1_and_no_sequence_is_masked(hybrid_run):
    run = hybrid_run[0]
    assert run.curve("rollout_corr/rollout_is_mean") == pytest.approx([1, 1], abs=1e-4)
    assert run.curve("actor/seq_logprob_error_masked_share") == [0, 0]


def test_the_export_is_the_student_that_was_validated(hybrid_run, tiny):
    run, _, teacher = hybrid_run
    student = exported(run, 2)
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
    right, _ = reference.distillation_step(student, teacher, episodes, temperature=0.8)
    assert run.curve("val-aux/teacher_kl") == pytest.approx([right], rel=1e-4)


def test_a_lora_run_is_exported_with_its_adapter_merged(hybrid_run, tiny, tmp_path):
    run, untrained, _ = hybrid_run
    card = assert_exports(run, tmp_path, exported(run, 2), untrained, tiny.prompts, [CHAT_STOP])
    assert "Trained from `student` with `ours`" in card and "`teacher`, adapter_path `theirs`" in card


def saying_only(stop, source):
    """Changes the model in `source` so that it says nothing but `stop`."""
    teacher = load_model(source)
    direction = torch.ones(teacher.config.hidden_size)
    teacher.model.embed_tokens.weight.data += 100 * direction
    teacher.lm_head.weight.data[stop] = 0.25 * direction
    teacher.save_pretrained(source)
    return source


@pytest.fixture(scope="module")
def pool_run(start, tiny, tmp_path_factory):
    """One teacher lacks the student's stop token, and the student lacks the pool's. That hangs after ten steps."""
    root = tmp_path_factory.mktemp("stops")
    student = save_model_with_new_stop(root / "student", seed=1)
    near = saying_only(CHAT_STOP, save_model(root / "near", seed=3))
    pooled = saying_only(NEW_STOP + 1, save_model_with_new_stop(root / "pooled", seed=3, new_tokens=2))
    data = save_prompts(root / "routed.parquet", tiny.prompts, data_source=["near", "pooled"] * 4)
    run = start(
        *("algorithm=opd", f"{MODEL}.path={student}", f"data.train_files={data}"),
        *(f"{TEACHER}.model_path={near}", f"{TEACHER}.key=near"),
        *added_teacher("pooled", model_path=pooled, placement="pool"),
        *(f"{LOSS}.loss_mode=forward_kl", f"{ACTOR}.optim.lr=1e-2"),
        *(*ENDLESS, "trainer.save_freq=10", "trainer.max_outage_seconds=10"),
    ).after_step(10)
    (server,) = [each for each in run.processes() if any(pooled in file.path for file in each.memory_maps())]
    server.suspend()
    run.wait(expect_success=False)
    server.resume()
    return run


def test_a_student_learns_to_stop_whichever_side_lacks_the_others_stop_token(pool_run, tiny):
    trained, stops = exported(pool_run, 10), [CHAT_STOP, NEW_STOP]
    assert trained.generation_config.eos_token_id == stops
    logits = [trained(torch.tensor([prompt_ids(text)])).logits[0, -1] for text in tiny.prompts]
    assert min(each.softmax(0)[stops].sum() for each in logits) > 0.99
    for name in ("teacher_model", "pooled"):  # or one teacher could have taught it for both
        curve = pool_run.curve(f"teacher/{name}/topk_reverse_kl")
        print(name, curve)
        assert curve[0] > 1 and curve[9] < 0.05 * curve[0], name


def test_a_pool_that_hangs_stops_the_run_with_a_checkpoint(pool_run):
    assert "no usable reply from the teacher pooled in the pool for 10 s" in pool_run.log
    assert "is saved in" in pool_run.log
    pool_run.assert_no_process_is_left()


def test_the_real_gpt2_nears_a_copy_of_itself_with_noise(train, tmp_path):
    name = "openai-community/gpt2"  # `make test-slow` downloads it
    student = snapshot_download(name, local_files_only=True, allow_patterns="config.json")
    torch.manual_seed(0)
    teacher = load_model(student)
    for weight in teacher.parameters():
        weight.data += 0.02 * weight.data.std() * torch.randn_like(weight) * (weight.dim() == 2)
    teacher.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(student).save_pretrained(tmp_path)
    texts = [f"The {thing} is" for thing in ("sky", "city", "old song", "best book", "war", "price", "dog", "plan")]
    data = save_prompts(tmp_path / "data.parquet", texts)

    run = train(
        "algorithm=opd",
        f"{MODEL}.path={name}",
        f"{MODEL}.custom_chat_template='{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}'",
        f"{TEACHER}.model_path={tmp_path}",
        f"data.train_files={data}",
        f"{ACTOR}.optim.lr=1e-6",
        "trainer.total_training_steps=3",
        GREEDY,
        env={"HF_HUB_OFFLINE": "1"},
    )
    before, after = (
        reference.distillation_step(model, teacher, run.first_episodes)
        for model in (load_model(student), exported(run, 3))
    )
    print(f"losses {run.curve('actor/distillation/loss')}; on the first answers {before[0]:.5f} -> {after[0]:.5f}")
    assert run.first_step == pytest.approx(before, rel=0.01)
    assert after[0] < before[0] and run.curve("actor/distillation/loss")[2] < run.first_step[0]
