"""What an agent worker makes of an answer for a teacher with another tokenizer."""

import pytest
from transformers import AutoTokenizer

from tests.support.agent_side import AgentSide, output_of
from tests.support.byte_models import texts
from tests.support.tiny_models import save_prompts
from tests.support.workers import guarded_config
from verl_opd.errors import UserError
from verl_opd.teachers.reply import TeacherError


@pytest.fixture(scope="module")
def retell(spellers, tmp_path_factory):
    data = save_prompts(tmp_path_factory.mktemp("data") / "data.parquet", texts(8, 0))
    side = AgentSide(guarded_config(spellers["student"], spellers["digits"], data))
    teacher = AutoTokenizer.from_pretrained(spellers["digits"])

    def run(names, mask=None, prompt_length=5):
        output = output_of([], side.tokenizer.convert_tokens_to_ids(names.split()), mask)
        return teacher.convert_ids_to_tokens(side.read({0: prompt_length}, output)[0]), output.response_mask

    return run


def test_a_control_token_that_the_teacher_lacks_is_masked_alone(retell):
    assert retell("a <note> 12 <start> <end>") == (["a", "1", "2", "<start>", "<end>"], [1, 0, 1, 1, 1])
    assert retell("<end>", mask=[0]) == ([], [0])
    with pytest.raises(TeacherError, match="only control tokens"):
        retell("<note> <note>")


def test_the_teachers_context_counts_its_own_tokens(retell):
    assert retell("12", prompt_length=254)[0] == ["1", "2"]
    with pytest.raises(TeacherError, match="have 257 tokens, and the teacher can read 256"):
        retell("12", prompt_length=255)


def test_a_turn_that_the_guards_could_not_foresee_stops_the_run(retell):
    with pytest.raises(UserError, match="several turns") as raised:
        retell("a b c", mask=[1, 0, 1])
    assert not isinstance(raised.value, TeacherError)
