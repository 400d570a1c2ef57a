"""The bytes of each token of a tokenizer, and its own tokens for any bytes.

They come from the vocabulary and never from `decode`, which strips spaces and replaces parts of characters.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from verl_opd.errors import UserError

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_SPACE_MARK = "▁"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Some tokenizers call these special, but they are part of what a model says.
_TAG = re.compile(r"</?[\w:]*(think|tool)\w*>")
_NO_SPACE_IN_FRONT: dict[str, Any] = {
    "ByteLevel": {"add_prefix_space": False},
    "Metaspace": {"prepend_scheme": "never"},
}
_NOT_UTF8 = "\udc80-\udcff"  # what `surrogateescape` makes of such bytes


class UnknownBytes(UserError):
    """Continues "The tokenizer ..."."""


class Unspellable(UserError):
    """Continues "The answer ..."."""


@dataclass
class TokenBytes:
    text: dict[int, bytes]
    controls: dict[int, str]  # the names of the special tokens that are no stop tokens. Neither kind has bytes
    stop_ids: Sequence[int]  # the first stands for all
    vocab_size: int  # of the model, which may pad
    split: Callable[[str], Iterable[int | str]]  # the tokenizer's own way; what it makes no text token of stays text
    unsplittable: str = ""  # characters that `split` would change

    def __post_init__(self) -> None:
        self._id_of = {piece: token for token, piece in self.text.items()}  # of ids with the same bytes, the last
        self._longest = max(map(len, self._id_of))
        self._odd_runs = re.compile(f"([{_NOT_UTF8}{self.unsplittable}]+)")

    def pieces(self, tokens: Iterable[int]) -> list[bytes]:
        return list(map(self.text.__getitem__, tokens))

    def encode(self, data: bytes) -> list[int]:
        """Text tokens that spell exactly `data`. Raises Unspellable."""
        tokens = []
        for number, run in enumerate(self._odd_runs.split(data.decode(errors="surrogateescape"))):
            piece = run.encode(errors="surrogateescape")
            encoded = [] if number % 2 else self._encoded_by_tokenizer(run)
            # An encoder may drop a byte that it lacks, and say nothing.
            tokens += encoded if b"".join(self.pieces(encoded)) == piece else self.cover(piece)
        return tokens

    def cover(self, data: bytes) -> list[int]:
        """By longest match. Raises Unspellable."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._id_of), None)
            if end is None:
                raise Unspellable(f"holds the byte 0x{data[start]:02X}, for which there is no token")
            tokens.append(self._id_of[data[start:end]])
            start = end
        return tokens

    def _encoded_by_tokenizer(self, string: str) -> list[int]:
        tokens = []
        for each in self.split(string):
            if isinstance(each, int):
                tokens.append(each)
            else:
                tokens += self.cover(each.encode())
        return tokens


def read_token_bytes(tokenizer: Any, vocab_size: int, stop_ids: Sequence[int]) -> TokenBytes:
    """Of a tokenizer of transformers, and its model's ids. Raises UnknownBytes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise UnknownBytes(f"is a {type(tokenizer).__name__}, which has no tokenizer.json")
    setup = json.loads(backend.to_str())
    is_byte_level = _is_byte_level(setup)
    pieces = backend.get_vocab(with_added_tokens=False)
    text = _byte_level_text(pieces) if is_byte_level else _sentencepiece_text(pieces)
    controls = {}
    for added in setup["added_tokens"]:
        token, name = added["id"], added["content"]
        text.pop(token, None)
        added |= {"special": added["special"] and not _TAG.fullmatch(name), "lstrip": False, "rstrip": False}
        if added["special"]:
            controls[token] = name
        else:
            text[token] = name.encode() if is_byte_level else _sentencepiece_bytes(name)
    encoder, usable = _plain_encoder(setup, is_byte_level), set(range(vocab_size)) - set(stop_ids)
    text = {token: piece for token, piece in text.items() if piece and token in usable}
    controls = {token: name for token, name in controls.items() if token in usable}

    def split(string: str) -> list[int | str]:
        # A unigram model finds its special tokens in text, whatever it is told.
        tokens = encoder.encode_batch_fast([string], add_special_tokens=False)[0].ids
        return [token if token in text else encoder.id_to_token(token) for token in tokens]

    return TokenBytes(text, controls, stop_ids, vocab_size, split, "" if is_byte_level else _SPACE_MARK)


def _is_byte_level(setup: dict[str, Any]) -> bool:
    """Or else it is SentencePiece with byte fallback."""
    model = setup["model"]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] not in ("BPE", "Unigram") or marks_words:
        raise UnknownBytes(f"is of the type {model['type']}, and drops the spaces between words")
    if any(step["type"] == "ByteLevel" for step in _steps(setup["pre_tokenizer"])):
        return True
    # transformers sets the flag by the tokenizer's class, whatever the vocabulary holds.
    pieces = model["vocab"] if model["type"] == "BPE" else [piece for piece, _ in model["vocab"]]
    if not (model.get("byte_fallback") and any(map(_BYTE_PIECE.fullmatch, pieces))):
        raise UnknownBytes("is neither byte-level nor has a byte fallback")
    return False


def _steps(pre_tokenizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    if pre_tokenizer and pre_tokenizer["type"] == "Sequence":
        return [step for each in pre_tokenizer["pretokenizers"] for step in _steps(each)]
    return [pre_tokenizer] if pre_tokenizer else []


def _byte_level_text(pieces: dict[str, int]) -> dict[int, bytes]:
    known = (piece for piece in sorted(pieces) if _BYTE_OF_LETTER.keys() >= set(piece))
    return {pieces[piece]: bytes(map(_BYTE_OF_LETTER.__getitem__, piece)) for piece in known}


def _sentencepiece_text(pieces: dict[str, int]) -> dict[int, bytes]:
    """The byte pieces come first, so that `A` stands for `<0x41>`."""
    ordered = sorted(pieces, key=lambda piece: (not _BYTE_PIECE.fullmatch(piece), piece))
    return {pieces[piece]: _sentencepiece_bytes(piece) for piece in ordered}


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE_MARK, " ").encode()


def _plain_encoder(setup: dict[str, Any], is_byte_level: bool) -> Tokenizer:
    """It changes no text, adds no space in front, and reads the name of a special token as text."""
    for step in _steps(setup["pre_tokenizer"]):
        step |= _NO_SPACE_IN_FRONT.get(step["type"], {})
    normalizer = None if is_byte_level else {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
    setup["model"]["dropout"] = None
    encoder = Tokenizer.from_str(json.dumps(setup | {"normalizer": normalizer, "truncation": None, "padding": None}))
    encoder.encode_special_tokens = True
    return encoder
