"""The images in a teacher's messages, and the tokens and tensors that its processor makes of them."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.turns import prompt_text
from verl_opd.data.messages import Message
from verl_opd.errors import first_line
from verl_opd.services.access import run_blocking
from verl_opd.teachers.trials import ImageTrial, trial_images

Part = dict[str, Any]
_MARK = "<image>"  # verl's


class UnreadableImage(ValueError):
    pass


def parts_of(messages: Sequence[Message]) -> list[Part]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, dict) and part.get("type") == "image"]


def parts_from(cell: Any) -> list[Part]:
    """Of a column in the form of verl's `images`. One image may stand by itself."""
    parts = []
    for image in [] if cell is None else [cell] if isinstance(cell, str | dict | Image.Image) else cell:
        options = {key: value for key, value in image.items() if value is not None} if isinstance(image, dict) else {}
        data, path = options.pop("bytes", None), options.pop("path", None)
        try:
            source = Image.open(io.BytesIO(data)) if data else path if isinstance(image, dict) else image
        except OSError as error:
            raise UnreadableImage(first_line(error)) from error
        parts.append(
            {"type": "image", "image": os.fspath(source) if isinstance(source, os.PathLike) else source} | options
        )
    return parts


def with_images(messages: Sequence[Message], images: Sequence[Part]) -> list[Message]:
    """They take the places of the messages' images and marks. With no such place, they open the user's first turn."""
    contents = [_split_at_marks(message["content"]) for message in messages]
    places = [
        (content, at) for content in contents for at, part in enumerate(content) if part["type"] in ("image", _MARK)
    ]
    if images and (marks := sum(content[at]["type"] == _MARK for content, at in places)) and len(places) != len(images):
        raise ValueError(f"its prompt has {marks} {_MARK} mark(s) for {len(images)} image(s)")
    if not places:
        asked = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[asked][:0] = images
    for number, (content, at) in reversed(list(enumerate(places))):
        content[at : at + 1] = images[number : None if number == len(places) - 1 else number + 1]
    return [message | {"content": _plain(content)} for message, content in zip(messages, contents, strict=True)]


def _split_at_marks(content: Any) -> list[Part]:
    if not isinstance(content, str):
        return list(content)
    pieces = filter(None, re.split(f"({_MARK})", content))
    return [{"type": _MARK} if piece == _MARK else {"type": "text", "text": piece} for piece in pieces]


def _plain(content: list[Part]) -> str | list[Part]:
    """A text model's template takes no parts."""
    return "".join(part["text"] for part in content) if all(part["type"] == "text" for part in content) else content


@dataclass(frozen=True)
class Seen:
    ids: list[int]  # with a run of tokens for each image
    images: list[Any]  # of PIL
    inputs: dict[str, Any]  # the processor's tensors


@dataclass(frozen=True)
class Sight:
    """A model's processor, with the run's way to load images."""

    processor: Any  # None for a text model
    dataset_class: Any
    data_config: Any

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.data_config.get("mm_processor_kwargs") or {})

    def see(self, text: str, messages: Sequence[Message]) -> Seen:
        """`text` is the rendering of the `messages`, which have images. It blocks."""
        if not hasattr(self.processor, "image_processor"):
            raise ValueError("its prompt has an image, and it has no processor for images")
        size = getattr(self.processor.image_processor, "patch_size", 14)
        try:
            loading = self.dataset_class.process_multi_modal_info(
                messages, image_patch_size=size, config=self.data_config
            )
            images = run_blocking(loading)[0]
        except (OSError, ValueError) as error:
            raise UnreadableImage(first_line(error)) from error
        inputs = dict(
            self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt", **self.options)
        )
        ids, _ = inputs.pop("input_ids")[0].tolist(), inputs.pop("attention_mask", None)
        if self.processor.image_token_id not in ids:
            raise ValueError("the chat template leaves out the images, or writes another model's token for them")
        return Seen(ids, images, inputs)

    def trial(self) -> ImageTrial:
        template = ChatTemplate(self.processor.tokenizer, {}, self.processor)
        messages = with_images([{"role": "user", "content": "What is this?"}], parts_from(trial_images()[:1]))
        text = prompt_text(template, messages)
        ids = self.processor(text=[text], images=trial_images()[:1], add_special_tokens=False, **self.options)[
            "input_ids"
        ]
        return ImageTrial(list(map(int, ids[0])), self.processor.image_token_id, self.options)
