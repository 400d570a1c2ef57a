"""The field `log`: means over the tokens that count, under names of a function's own choice."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

PREFIX = "objective/"
_NAME = re.compile(r"\w[\w./-]*")


@dataclass
class LoggedSums:
    """They add up over ranks and updates, whichever names each has logged."""

    sums: dict[str, float] = field(default_factory=dict)
    tokens: Counter[str] = field(default_factory=Counter)

    def add(self, other: "LoggedSums") -> None:
        self.sums |= {name: self.sums.get(name, 0.0) + total for name, total in other.sums.items()}
        self.tokens.update(other.tokens)

    def metrics(self) -> dict[str, float]:
        return {name: total / self.tokens[name] for name, total in self.sums.items() if self.tokens[name]}


class LoggedMeans:
    def __init__(self) -> None:
        self._calls: list[tuple[str, Tensor, Tensor]] = []  # on the device, so that no micro-batch waits for them

    def add(self, metric: str, values: Tensor, mask: Tensor) -> None:
        self._calls.append((metric, torch.where(mask, values.detach(), 0).sum(), mask.sum()))

    def logger(self, mask: Tensor) -> Callable[[str, Any], None]:
        def log(name: str, value: Any) -> None:
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise ValueError(f"log needs a name of letters, digits and _./- first, and got {name!r:.60}")
            values = torch.as_tensor(value, dtype=torch.float32, device=mask.device)
            if values.shape not in ((), (1,), mask.shape[:1], (len(mask), 1), mask.shape):
                raise ValueError(f"log({name!r}) got the shape {list(values.shape)}, and takes a number, [B] or [B, R]")
            self.add(PREFIX + name, values[:, None] if values.dim() == 1 else values, mask)

        return log

    def summed(self) -> LoggedSums:
        logged = LoggedSums()
        for name, total, tokens in self._calls:
            logged.add(LoggedSums({name: float(total)}, Counter({name: int(tokens)})))
        return logged
