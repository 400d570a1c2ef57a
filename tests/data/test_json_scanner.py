"""The streaming scanner against the standard library's parser, on seeded documents and tiny windows."""

import io
import json
import random
from pathlib import Path

import pytest

from verl_opd.data import json_file
from verl_opd.errors import UserError

CHARACTERS = 'ab ,:[]{}"\\/\n\t`é中😀\u2028\ufeff0-'


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 6:
        return random_record(rng, depth + 1)
    text = "".join(rng.choices(CHARACTERS, k=rng.randrange(40)))
    number = rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 30)
    return [text, text, rng.randrange(-(10**20), 10**20), number, rng.choice([True, False, None, -float("inf")])][kind]


def random_record(rng, depth=0):
    return {"".join(rng.choices(CHARACTERS, k=3)): random_value(rng, depth) for _ in range(rng.randrange(4))}


def random_document(rng):
    """An array, and the line on which each of its items starts."""
    text, lines = "[", []
    for index in range(rng.randrange(6)):
        text += "," * (index > 0) + rng.choice(["", " ", "\n", "\n\n  "])
        lines.append(text.count("\n") + 1)
        item = random_record(rng) if rng.random() < 0.7 else random_value(rng)
        text += json.dumps(item, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
    return text + rng.choice(["]", "\n]\n"]), lines


def as_written(text):
    return json.loads(text, parse_int=str, parse_float=str)


@pytest.fixture
def scan(monkeypatch):
    def scan(text, rng):
        monkeypatch.setattr(json_file, "_CHUNK_SIZE", rng.choice([1, 2, 3, 7, 16, 64, 4096]))
        return list(json_file._Scanner(io.StringIO(text, newline="\n"), Path("f")).values())

    return scan


@pytest.mark.parametrize("seed", range(8))
def test_an_array_gives_the_values_of_json_and_their_lines(scan, seed):
    rng = random.Random(seed)
    for _ in range(200):
        text, lines = random_document(rng)
        assert scan(text, rng) == [(f"f, line {n}", item) for n, item in zip(lines, as_written(text), strict=True)], (
            text
        )


@pytest.mark.parametrize("seed", range(4))
def test_records_one_after_another_give_the_values_of_json(scan, seed):
    rng = random.Random(seed)
    for _ in range(200):
        records = [json.dumps(random_record(rng), ensure_ascii=False) for _ in range(rng.randrange(6))]
        text = rng.choice(["\n", "", ",\n", "\n// a {note\n"]).join(records)
        assert [value for _, value in scan(text, rng)] == list(map(as_written, records)), text


@pytest.mark.parametrize("seed", range(4))
def test_a_cut_array_is_an_error_and_a_damaged_record_fails_as_in_json(scan, seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = random_document(rng)[0].rstrip()
        with pytest.raises(UserError, match=r"f, line \d+"):
            scan(text[: rng.randrange(1, len(text))], rng)
        record = json.dumps({"key": random_value(rng)}, ensure_ascii=False)
        place = rng.randrange(1, len(record))
        damaged = record[:place] + rng.choice(["", *CHARACTERS]) + record[place + 1 :]
        try:
            expected, end = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode(damaged)
        except ValueError:
            with pytest.raises(UserError, match="not valid JSON"):
                scan(damaged, rng)
        else:
            assert end < len(damaged) or scan(damaged, rng) == [("f, line 1", expected)]
