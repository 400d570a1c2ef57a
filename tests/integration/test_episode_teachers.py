"""What an agent worker asks of the teachers of one row."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from tests.support.agent_side import AgentSide, output_of
from tests.support.byte_models import texts
from tests.support.own_reference import FILE
from tests.support.runs import TEACHER, added_teacher
from tests.support.tiny_models import save_prompts
from tests.support.workers import guarded_config
from verl_opd.config.spec import spec_of
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.rollout.episode_teachers import EpisodeTeachers
from verl_opd.integration.rollout.teacher_answers import TeacherAnswers
from verl_opd.integration.rollout.teacher_prompts import Prompt
from verl_opd.teachers.reply import TeacherError

ROUTED = batch_layout.TEACHER, batch_layout.in_seat(batch_layout.TEACHER, 1)


@pytest.fixture(scope="module")
def spec(tiny, tmp_path_factory):
    """Both are served. The second only lends its fields, to a function that reads them."""
    data = save_prompts(tmp_path_factory.mktemp("data") / "data.parquet", tiny.prompts, data_source=["b"] * 8)
    served = {"model_path": tiny.teacher, "url": "http://localhost:9"}
    overrides = (f"{TEACHER}.key='*'", f"{TEACHER}.url={served['url']}", *added_teacher("b", weight=0, **served))
    function = f"algorithm.token_loss.fn={FILE}:away_from_b"
    return spec_of(guarded_config(tiny.student, tiny.teacher, data, *overrides, function))


def fields_of(spec, reply, declining=()):
    async def prompt_ids(index, *_):
        return None if index in declining else Prompt([1, 2], {})

    prompts, servers = SimpleNamespace(of=prompt_ids), SimpleNamespace(fields=reply)
    teachers = EpisodeTeachers(spec, prompts, TeacherAnswers(spec, {}, prompts), servers)
    output = SimpleNamespace(response_ids=[5], response_mask=[1])
    return asyncio.run(asyncio.wait_for(teachers.fields([0, 1], output, {}, None, None), 10))


def test_servers_are_asked_at_the_same_time_and_each_reply_gets_its_seat(spec):
    asked = set()

    async def reply(index, *_):
        asked.add(index)
        while len(asked) < 2:
            await asyncio.sleep(0)
        return {"scores": torch.tensor([10 + index])}

    fields = fields_of(spec, reply)
    assert [int(fields[name]) for name in (*ROUTED, "scores", batch_layout.in_seat("scores", 1))] == [0, 1, 10, 11]


async def second_fails(index, *_):
    if index:
        raise TeacherError("It refuses.")
    return {}


def test_one_failure_fails_the_row(spec):
    with pytest.raises(TeacherError, match="It refuses"):
        fields_of(spec, second_fails)


def test_a_row_goes_on_without_a_teacher_that_declines_unless_only_lenders_are_left(spec):
    assert [int(fields_of(spec, second_fails, declining=[1])[name]) for name in ROUTED] == [0, batch_layout.NO_TEACHER]
    assert fields_of(spec, second_fails, declining=[0]) is None


def test_a_training_row_that_the_guards_could_not_see_needs_each_teacher_that_a_field_names(spec):
    teachers = EpisodeTeachers(spec, None, None, None)
    assert teachers.of_row({"data_source": "b"}, False) == [0, 1] and teachers.of_row({}, True) == [0]
    with pytest.raises(UserError, match="The teacher b lacks the key 'c'"):
        teachers.of_row({"data_source": "c"}, False)


def test_a_control_token_that_one_teacher_lacks_is_masked_and_read_by_none(spellers, tmp_path):
    data, second = save_prompts(tmp_path / "data.parquet", texts(8, 0)), spellers["sibling"]
    both = f"{TEACHER}.key='*'", *added_teacher("b", key="'*'", model_path=second, alignment="bytes")
    side = AgentSide(guarded_config(spellers["student"], spellers["digits"], data, *both))
    ids = side.tokenizer.convert_tokens_to_ids(["a", "<note>", "<end>"])
    output = output_of([], ids)
    assert side.read({1: 5}, output)[1] == ids
    assert side.read({0: 5, 1: 5}, output)[1] == [ids[0], ids[2]] and output.response_mask == [1, 0, 1]
