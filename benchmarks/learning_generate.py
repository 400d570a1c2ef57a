"""`verl-opd generate`, with the marks of `learning_clock` around the answering."""

import sys
from typing import Any

from learning_clock import mark

from verl_opd.cli.main import main
from verl_opd.generation.answering import Answering


async def _through(self: Answering, *arguments: Any, answer: Any = Answering.through) -> None:
    mark("start")
    await answer(self, *arguments)
    mark("stop")


if __name__ == "__main__":
    Answering.through = _through
    sys.exit(main(["generate", *sys.argv[1:]]))
