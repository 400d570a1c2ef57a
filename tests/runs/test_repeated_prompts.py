"""Which validation rows `verl-opd eval` takes for one prompt."""

import pytest
import torch
from PIL import Image

from verl_opd.integration.evaluate.repeats import first_copies


def row(content="Go.", **columns):
    messages = [{"role": "user", "content": content}]
    return {"prompt": messages, "raw_prompt": messages, "dummy_tensor": torch.tensor([0]), **columns}


def picture(colour):
    return [{"type": "image", "image": Image.new("RGB", (2, 2), colour)}, {"type": "text", "text": "What is it?"}]


@pytest.mark.parametrize(
    ("loop", "rows", "expected"),
    [
        ("single_turn_agent", [row("A b", year=1), row("ab"), row("a \n B", year=2), row("A b")], {"2": "0", "3": "0"}),
        ("single_turn_agent", [row(data_source=name) for name in "aba"], {"2": "0"}),
        ("single_turn_agent", [row(picture(colour)) for colour in ("red", "blue", "red")], {"2": "0"}),
        ("openenv", [row(reset={"seed": seed}) for seed in (1, 2, 1)], {"2": "0"}),
        ("single_turn_agent", [row(agent_name="game", level=level) for level in (1, 2, 2)], {"2": "1"}),
        ("tool_agent", [row(text, extra_info={"index": index}) for index, text in enumerate("aba")], {"2": "0"}),
        ("openenv", [row(), row(), row()], {}),
    ],
)
def test_first_copies(loop, rows, expected):
    rows = [each | {"uid": str(number), "index": number} for number, each in enumerate(rows)]
    assert first_copies(rows, loop, "prompt") == expected
