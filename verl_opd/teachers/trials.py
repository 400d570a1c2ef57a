"""Small requests that show, before training, whether a server can score chosen ids and whether it sees images."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from verl_opd.services.service import Transient
from verl_opd.teachers.reply import TeacherReply

# What a probe has scored, as a prompt of two tokens and its response: ids that every vocabulary has.
PROBE_IDS = [1, 2, 3, 7, 4, 9, 5, 8, 6, 3, 9, 2, 5, 7, 1, 4]
CHOSEN_IDS_SINCE = "0.32"  # of vLLM. Before, it took one list for all positions
_SIDE = 112  # pixels


@dataclass(frozen=True)
class ImageTrial:
    prompt: list[int]  # with the tokens of one of `trial_images`
    token_id: int
    processor_options: dict[str, Any]


def trial_images() -> list[Any]:
    return [Image.new("RGB", (_SIDE, _SIDE), colour) for colour in ("red", "blue")]


def chosen_ids_for_trial(width: int) -> np.ndarray:
    """For the response of PROBE_IDS."""
    return np.resize(PROBE_IDS, (len(PROBE_IDS) - 2, width))


async def require_sight(score_with: Callable[[Any], Awaitable[TeacherReply]]) -> None:
    """A server ignores what it does not know, and would score an image's tokens as text."""
    first, second = [(await score_with(image)).token_log_probs for image in trial_images()]
    if np.array_equal(first, second):
        raise Transient("its scores are the same whatever the image")
