"""Teachers on devices of their own, the student's top k from a server, and several turns across tokenizers."""

import json

import pytest

from tests.support import reference, templates
from tests.support.byte_models import save_renumbered
from tests.support.environments import serve_test_environment
from tests.support.runs import LOSS, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.templates import TOOLS, calling, save_model_with, save_rows, turn
from tests.support.tiny_models import chat, load_model, prompt_ids, save_prompts
from verl_opd.config.lookups import OPENENV_LOOP

pytestmark = pytest.mark.e2e
MODEL = "actor_rollout_ref.model"


def test_the_students_top_k_from_a_dedicated_teacher_and_a_server_on_two_nodes(train, tiny, tmp_path):
    """The server refuses the second request for one row. Only one node has room for the dedicated teacher."""
    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=["near", "far"] * 4)
    refused = prompt_ids(tiny.prompts[1])

    def misbehave(ids, attempt):
        return "400" if attempt == 1 and ids[: len(refused)] == refused else None

    with serve_model(tiny.teacher, release="latest", misbehave=misbehave) as server:
        run = train(
            *("algorithm=opd", f"data.train_files={data}", f"data.val_files={data}", "trainer.test_freq=1"),
            *(f"{LOSS}.support=student_topk", "distillation.teacher_requests.max_failed_share=0.2"),
            *(
                f"{TEACHER}.placement=dedicated",
                f"{TEACHER}.key=near",
                "distillation.n_gpus_per_node=2",
                "trainer.nnodes=1",
            ),
            *added_teacher("far", model_path=tiny.teacher, url=server.url),
            simulate=["--nodes", "2"],
        )
    rows, models = run.first_episodes, map(load_model, (tiny.student, tiny.teacher))
    assert len(rows) == 7 and refused not in [row.prompt for row in rows]
    right = reference.distillation_step(*models, rows, support="student_topk", tail="sampled")
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert run.curve("training/teacher_failures") == [1] and len(server.requests) == 3 * 4
    assert run.curve("val-aux/teacher_kl")[0] > 0


def test_with_renumbered_ids_given_turns_openenv_and_the_tool_loop_give_the_ordinary_step(train, tmp_path):
    student, teacher = (save_model_with(tmp_path / str(seed), templates.PLAIN, seed) for seed in (1, 2))
    model = load_model(student)  # a part that all embeddings share makes it stop within a few tokens
    model.model.embed_tokens.weight.data += 1
    stop = model.config.eos_token_id
    model.lm_head.weight.data[stop] = 0.12
    model.save_pretrained(student)
    renumbered = save_renumbered(tmp_path / "renumbered", teacher, templates.tokenizer_with(templates.PLAIN))
    answer = [calling(json.dumps({"a": 1})), turn("tool", "2"), turn("assistant", "Hm"), turn("user", "So?")]
    rows = [
        {"prompt": chat(f"Q{number}"), "response": [*answer, turn("assistant", "The Nile")], "reset": {"turns": 3}}
        | {"agent_name": "tool_agent" if number % 2 else OPENENV_LOOP, "tools": json.dumps(TOOLS)}
        for number in range(16)
    ]
    with serve_test_environment() as url:
        run = train(
            *("algorithm=opd", f"{MODEL}.path={student}", f"{TEACHER}.model_path={renumbered}", f"{LOSS}.tail=bucket"),
            *(f"data.train_files={save_rows(tmp_path / 'data.parquet', rows)}", "data.train_batch_size=16"),
            *("data.max_prompt_length=64", "data.max_response_length=200", "distillation.off_policy.share=0.25"),
            *(f"openenv.url={url}", "openenv.max_turn_tokens=6", f"{ROLLOUT}.multi_turn.format=always"),
            f"{ROLLOUT}.multi_turn.function_tool_path={SUPPORT}/always_calling.py",
            f"{ROLLOUT}.multi_turn.max_assistant_turns=3",
        )
    episodes, tokenizer = run.first_episodes, templates.tokenizer_with(templates.PLAIN)
    heard = [
        tokenizer.decode([token for token, is_live in zip(each.response, each.mask, strict=True) if not is_live])
        for each in episodes
    ]
    assert len(episodes) == 16 and all(any(words in each for each in heard) for words in ("So?", "turn 2", "It is 2"))
    right = reference.distillation_step(load_model(student), load_model(teacher), episodes)
    print("relative errors:", *(f"{abs(got / its - 1):.1e}" for got, its in zip(run.first_step, right, strict=True)))
    assert run.first_step == pytest.approx(right, rel=1e-4)
    assert "is compared on the texts" in run.log and run.curve("alignment/untaught_share") == [0]
