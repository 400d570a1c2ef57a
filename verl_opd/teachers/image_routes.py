"""The ways to send images with a request for scores, cheapest first. A server gets pixels, never an address."""

import base64
import io
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec

from verl_opd.services.service import Transient
from verl_opd.teachers.connection import TeacherConnection
from verl_opd.teachers.routes import Question

_RENDER_PATH = "/v1/chat/completions/render"
_MOST_BYTES_A_TOKEN = 2**16  # of a processor's pixels in base64. Qwen3-VL's take half of that


@dataclass(frozen=True)
class Pictures:
    images: list[Any]  # of PIL, in the order of their tokens
    token_id: int  # a prompt has a run of it for each
    processor_options: dict[str, Any]

    @cached_property
    def urls(self) -> list[str]:
        """PNG, since the server must see the very pixels."""
        files = [io.BytesIO() for _ in self.images]
        for image, file in zip(self.images, files, strict=True):
            image.convert("RGB").save(file, format="PNG", compress_level=1)
        return [f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}" for file in files]

    def runs_in(self, ids: list[int]) -> list[dict[str, int]]:
        runs, offset = [], 0
        for token, run in groupby(ids):
            length = len(list(run))
            runs += [{"offset": offset, "length": length}] * (token == self.token_id)
            offset += length
        return runs


class _Rendered(msgspec.Struct):
    features: dict[str, Any]


async def _content_parts(connection: TeacherConnection, question: Question, pictures: Pictures) -> dict[str, Any]:
    """The server makes a run of each image's one token."""
    ids = question.prompt + question.response
    pairs = zip([None, *ids], ids, strict=False)
    return {
        "token_ids": [token for before, token in pairs if not before == token == pictures.token_id],
        "content_parts": [{"type": "image_url", "url": url} for url in pictures.urls],
        "mm_processor_kwargs": pictures.processor_options or None,
    }


async def _features(connection: TeacherConnection, question: Question, pictures: Pictures) -> dict[str, Any]:
    """The server's processor turns the images into tensors, which go back to it with our ids."""
    runs = pictures.runs_in(question.prompt + question.response)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in pictures.urls]
    request: dict[str, Any] = {"model": question.model, "messages": [{"role": "user", "content": parts}]}
    request |= {"max_tokens": 1, "mm_processor_kwargs": pictures.processor_options or None}
    body = await connection.send(_RENDER_PATH, request, _MOST_BYTES_A_TOKEN * sum(run["length"] for run in runs))
    try:
        features = msgspec.json.decode(body, type=_Rendered).features
        theirs = [run["length"] for run in features["mm_placeholders"]["image"]]
    except (msgspec.DecodeError, LookupError, TypeError):
        raise Transient(f"the reply to {_RENDER_PATH} has no images") from None
    if theirs != (ours := [run["length"] for run in runs]):
        raise Transient(f"the server gives the images {theirs} tokens, and the processor of model_path {ours}")
    return {"features": features | {"mm_placeholders": {"image": runs}}}


async def _image_data(connection: TeacherConnection, question: Question, pictures: Pictures) -> dict[str, Any]:
    return {"image_data": pictures.urls}


# Each gives what is added to the request.
IMAGE_ROUTES: dict[str, dict[str, Callable[[TeacherConnection, Question, Pictures], Awaitable[dict[str, Any]]]]] = {
    "vllm": {"content_parts": _content_parts, "features": _features},
    "sglang": {"image_data": _image_data},
}
