"""The default path on one GPU: vLLM rollouts, FSDP2 in bf16, flash attention and a colocated teacher."""

import importlib.util

import pytest
import torch

from tests.support import reference
from tests.support.runs import ACTOR, GREEDY, RESPONSE_LENGTH, ROLLOUT, TEACHER, TINY, Run
from tests.support.tiny_models import CHAT_STOP, load_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["vllm", "flash_attn"])), reason="needs vLLM and flash-attn"
    ),
]


def test_the_first_step_is_right_and_the_student_learns(tiny, tmp_path):
    overrides = [
        "algorithm=opd",
        *TINY,
        f"actor_rollout_ref.model.path={tiny.student}",
        f"{TEACHER}.model_path={tiny.steady_teacher}",
        *(f"data.{split}_files={tiny.data}" for split in ("train", "val")),
        f"{ROLLOUT}.enforce_eager=true",
        f"{ROLLOUT}.gpu_memory_utilization=0.2",
        f"{ACTOR}.optim.lr=3e-3",
        "trainer.n_gpus_per_node=1",
        "trainer.total_training_steps=12",
        "trainer.test_freq=6",
        GREEDY,
    ]
    run, student = Run(tmp_path, overrides).wait(), load_model(tiny.student)
    episodes = reference.greedy_episodes(student, tiny.prompts, RESPONSE_LENGTH, [CHAT_STOP])
    # bf16 can change a greedy token, and with it the rest of that answer.
    assert run.first_step == pytest.approx(
        reference.distillation_step(student, load_model(tiny.steady_teacher), episodes), rel=0.2
    )
    assert run.curve("val-aux/teacher_kl")[-1] < 0.9 * run.first_step[0]
