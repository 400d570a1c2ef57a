"""Where a teacher's images go in its messages, and how they reach a server."""

import asyncio
import base64
import io
import json

import pytest
from PIL import Image

from verl_opd.services.service import Transient
from verl_opd.teachers.image_routes import IMAGE_ROUTES, Pictures
from verl_opd.teachers.images import UnreadableImage, parts_from
from verl_opd.teachers.prompts import TeacherPromptSpec
from verl_opd.teachers.routes import Question

STUDENTS, FIRST, SECOND = ({"type": "image", "image": name} for name in ("s.png", "a.png", "b.png"))


def text(words):
    return {"type": "text", "text": words}


ROW = {"raw_prompt": [{"role": "user", "content": [text("See "), STUDENTS, text("Why?")]}], "none": None}
ROW |= {"two": ["a.png", {"bytes": None, "path": "b.png"}], "caption": "A cat.", "marked": "In <image>, a cat."}


@pytest.mark.parametrize(
    ("keys", "content"),
    [
        ({"has_teacher_template": True}, ROW["raw_prompt"][0]["content"]),
        ({"hides_images": True}, "See Why?"),
        ({"images_key": "none"}, "See Why?"),
        ({"images_key": "two"}, [text("See "), FIRST, SECOND, text("Why?")]),
        ({"prompt_key": "caption"}, [STUDENTS, text("A cat.")]),
        ({"prompt_key": "marked"}, [text("In "), STUDENTS, text(", a cat.")]),
        ({"prompt_key": "marked", "hides_images": True}, "In , a cat."),
    ],
)
def test_the_teachers_messages(keys, content):
    assert TeacherPromptSpec(**keys).messages(ROW) == [{"role": "user", "content": content}]
    assert ROW["raw_prompt"][0]["content"] == [text("See "), STUDENTS, text("Why?")]


def test_a_mark_is_text_in_a_row_without_images_and_must_otherwise_match_them():
    row = ROW | {"raw_prompt": [{"role": "user", "content": "Why?"}]}
    assert TeacherPromptSpec(prompt_key="marked").messages(row)[0]["content"] == ROW["marked"]
    with pytest.raises(ValueError, match=r"1 <image> mark\(s\) for 2 image"):
        TeacherPromptSpec(prompt_key="marked", images_key="two").messages(row)


def test_bytes_that_are_no_image():
    with pytest.raises(UnreadableImage, match="cannot identify"):
        parts_from([{"bytes": b"no picture"}])


def test_a_prompt_fn_that_adds_text_to_parts_letter_by_letter_is_named():
    with pytest.raises(TypeError, match="neither None nor a list"):
        TeacherPromptSpec(prompt_fn=f"{__file__}:with_a_hint").messages(ROW)


def with_a_hint(messages, row, group):
    messages[-1]["content"] += "Think."
    return messages


class Renderer:
    def __init__(self, lengths):
        self._runs = [{"offset": 99, "length": length} for length in lengths]

    async def send(self, path, payload, most_bytes):
        self.payload = payload
        return json.dumps({"features": {"mm_hashes": {"image": ["a", "b"]}, "mm_placeholders": {"image": self._runs}}})


def added(kind, name, server=None):
    pictures = Pictures([Image.effect_noise((8, 8), 50).convert("RGB"), Image.new("L", (4, 4))], 9, {})
    question = Question("it", False, [1, 9, 9, 9, 2, 9, 9, 3], [4, 4], 8, 12)
    return pictures, asyncio.run(IMAGE_ROUTES[kind][name](server, question, pictures))


def test_a_server_gets_the_very_pixels_and_one_token_for_each_image():
    pictures, request = added("vllm", "content_parts")
    assert request["token_ids"] == [1, 9, 2, 9, 3, 4, 4]
    header, _, data = request["content_parts"][0]["url"].partition(",")
    assert header == "data:image/png;base64"
    assert Image.open(io.BytesIO(base64.b64decode(data))).tobytes() == pictures.images[0].tobytes()


def test_a_servers_features_are_placed_in_our_ids_if_it_counts_their_tokens_alike():
    runs = added("vllm", "features", Renderer([3, 2]))[1]["features"]["mm_placeholders"]["image"]
    assert runs == [{"offset": 1, "length": 3}, {"offset": 5, "length": 2}]
    with pytest.raises(Transient, match=r"\[3, 4] tokens, and the processor of model_path \[3, 2]"):
        added("vllm", "features", Renderer([3, 4]))
