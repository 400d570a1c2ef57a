"""`eval`'s fit on answers to images. The processor needs torchvision."""

import pytest
import transformers

from tests.integration.test_fit import answer, assert_equal, guarded, measured
from tests.stack.test_vision import ID, QUESTIONS, Seeing, picture, save_vision_model
from tests.support import fit_reference
from tests.support.reference import Episode
from tests.support.runs import TEACHER, added_teacher
from tests.support.tiny_models import chat

pytestmark = pytest.mark.stack


def test_student_and_teacher_see_the_image(tiny, tmp_path):
    folders = [save_vision_model(tmp_path / str(seed), seed) for seed in range(2)]
    processor = transformers.AutoProcessor.from_pretrained(folders[0])
    messages = chat([{"type": "image", "image": picture(1)}, {"type": "text", "text": QUESTIONS[0]}])

    def inputs_of(messages):
        text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return processor(text=[text], images=[picture(1)], return_tensors="pt")

    inputs = inputs_of(messages)
    episode = Episode(inputs["input_ids"][0].tolist(), [70, 71, 72, ID["im_end"]])
    teachers = f"{TEACHER}.model_path={folders[1]}", *added_teacher("told", model_path=folders[1], system_prompt="Look")
    config, _, _ = guarded(folders[0], tiny.data, *teachers, "data.max_prompt_length=96")

    _, metrics = measured(config, [answer(0, messages, episode, None, [picture(1)])])

    models = [Seeing(transformers.AutoModelForImageTextToText.from_pretrained(each), inputs) for each in folders]
    assert_equal(metrics["teacher_model"], fit_reference.fit(*models, [episode]))
    episode.teacher_prompt = inputs_of([{"role": "system", "content": "Look"}, *messages])["input_ids"][0].tolist()
    assert_equal(metrics["told"], fit_reference.fit(*models, [episode]))
