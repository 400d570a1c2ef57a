"""What the user should hear about without the conversion stopping."""

from collections import Counter
from collections.abc import Iterable

# Names and causes come from the input, so a strange file could have a new one in each row.
_MOST_NAMES = 1000
_MOST_CAUSES = 20


class Notes:
    """Each kind once, with a count and the first row."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._causes: set[str] = set()
        self._names: dict[str, dict[str, None]] = {}

    def add(self, note: str, where: str) -> None:
        self._counts[note] += 1
        self._first.setdefault(note, where)

    def add_caused(self, note: str, cause: str, where: str) -> None:
        if len(self._causes) < _MOST_CAUSES:
            self._causes.add(cause)
        self.add(f"{note}: {cause}" if cause in self._causes else f"{note}, for other causes", where)

    def add_names(self, note: str, names: Iterable[str]) -> None:
        for name in names:
            if len(known := self._names.setdefault(note, {})) <= _MOST_NAMES:
                known[name] = None

    def lines(self) -> list[str]:
        lines = [f"{count:,} {note} (first: {self._first[note]})" for note, count in self._counts.items()]
        for note, names in self._names.items():
            count = f"over {_MOST_NAMES:,}" if len(names) > _MOST_NAMES else f"{len(names):,}"
            lines.append(f"{count} {note}: {', '.join(f'{name!r:.80}' for name in names)}")
        return lines
