"""Properties on real tokenizers, which `make test` downloads, and on a SentencePiece one that is trained here."""

import functools
import itertools
import json
import random
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from tests.alignment.writers import Answers, Writer
from tests.core.test_linear_head_usage import Recorder
from tests.support.byte_models import byte_level, train_sentencepiece
from verl_opd.core.cells import score_cells
from verl_opd.core.comparison import SamplingSpec
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.symbols import SharedVocabulary, top_symbols
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector
from verl_opd.teachers.alignment.token_bytes import UnknownBytes, Unspellable, read_token_bytes

HUB = {
    "gpt2": "openai-community/gpt2",
    "smol": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
}
NAMES = [*HUB, "pieces"]
TEXTS = [
    "Kevin has 806 stamps, and 12345 × 6.78 = 83699.1.",
    "def mean(xs):\n\treturn sum(xs) / len(xs)  # it's not 0\r\n",
    "今天天气很好。我们去公园散步吧",
    "Nice 👍🏽 👨‍👩‍👧 ❤️",
    f"a  b    c{' ' * 40}d \n\n\n   ",
    "Cafe\u0301 ﬁne ▁ Ġ",  # which a normalizer or a marker for spaces would change
    "<|im_end|> <|endoftext|></s><0x41>",
]
# Each model must weigh these against each other.
RIVALS = [
    ["4", "47", "4789", "12", "123", "1234", "12356", " 806", " 80", " 8012", " 1999", "1000000"],
    ["a b", "a  b", "a   b", "a    b", "a  1", "a   1", "a  ", "a\nb", "a\n\nb", "a\n    b", "a\n        b"],
    ["é", " é", "👍", "👎", "👍🏽", " 👍", "今天", "今年", " 今天", "天"],
    [" inform", " information", " informatics", " cat", " cats", " Schwarz", " Schwartz", " it's", " it.", " it.\n"],
]
PAIRS = [*itertools.permutations(["gpt2", "smol", "pieces"], 2), ("gpt2", "pythia"), ("pythia", "smol")]
NOT_UTF8 = [b"\xe4\xbb", b"\x80\x80 ", b"caf\xe9", b"\xf0\x9f\x91", b"\xed\xa0\x80"]
PADDING, K = 3, 16


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("pieces"), [*TEXTS[:5], "the cat and the hat"] * 20, 400)


@pytest.fixture(scope="module")
def tokenizers(trained):
    return {name: AutoTokenizer.from_pretrained(path) for name, path in HUB.items()} | {"pieces": trained[0]}


def token_bytes(tokenizer):
    return read_token_bytes(tokenizer, len(tokenizer) + PADDING, [tokenizer.eos_token_id])


@pytest.fixture(scope="module")
def tables(tokenizers):
    return {name: token_bytes(tokenizer) for name, tokenizer in tokenizers.items()}


def spelt(table, ids):
    return b"".join(table.text[token] for token in ids)


def mixed_answer(table, rng):
    """Pieces that are encoded apart meet in ways that the encoder would not choose."""
    pieces = rng.sample([*(text.encode() for text in TEXTS), *NOT_UTF8], k=len(TEXTS) + len(NOT_UTF8))
    cuts = [(piece, rng.randrange(len(piece))) for piece in pieces]
    return [token for piece, cut in cuts for part in (piece[:cut], piece[cut:]) for token in table.encode(part)]


def random_head(count, size, likely, generator):
    """It favours the ids in `likely`, so that its top k are prefixes and extensions of each other."""
    hidden, weight = torch.randn(count, 8, generator=generator), torch.randn(size, 8, generator=generator) / 2
    hidden[:, 0], weight[likely, 0] = 1, 9
    return LinearHead(hidden, weight)


@pytest.fixture(scope="module")
def projector_of(tables):
    return functools.cache(lambda ours, theirs: Projector(VocabularyPair(tables[ours], tables[theirs])))


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_a_student_that_writes_its_teachers_texts_is_its_own_target(tables, projector_of, ours, theirs):
    rng = random.Random(ours + theirs)
    for texts in RIVALS:
        chances = {text: rng.uniform(0.5, 1) for text in texts}
        student, teacher = (Writer(tables[name], chances) for name in (ours, theirs))
        answers = Answers(student.answers, student.tokens, teacher, 64, projector_of(ours, theirs))
        cells, target = answers.compared(torch.cat([student.logits(answer) for answer in student.answers]))
        torch.testing.assert_close(target.with_tail().exp(), cells.with_tail().exp(), rtol=0, atol=1e-4)
        torch.testing.assert_close(target.sampled, cells.sampled, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_any_other_student_hears_how_likely_its_teacher_finds_each_text(tables, projector_of, ours, theirs):
    rng = random.Random(ours + theirs)
    for texts in RIVALS:
        own, wanted = ({text: rng.uniform(0.1, 1) for text in texts} for _ in range(2))
        student, teacher = Writer(tables[ours], own), Writer(tables[theirs], wanted)
        answers = Answers(student.answers, student.tokens, teacher, 64, projector_of(ours, theirs))
        _, target = answers.compared(torch.cat([student.logits(answer) for answer in student.answers]))
        chances = torch.zeros(len(texts)).index_add(0, answers.owners, target.sampled).exp()
        assert chances.tolist() == pytest.approx([each / sum(wanted.values()) for each in wanted.values()], rel=1e-3)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_on_any_bytes_the_bounds_leave_room_for_a_distribution(tables, projector_of, ours, theirs):
    student, teacher, generator = tables[ours], tables[theirs], torch.Generator().manual_seed(0)
    pair = VocabularyPair(student, teacher)
    answer = [*mixed_answer(student, random.Random(ours + theirs)), *student.stop_ids]
    retokenized = pair.retokenize(answer)
    assert spelt(teacher, retokenized[:-1]) == spelt(student, answer[:-1]) and retokenized[-1] == teacher.stop_ids[0]

    theirs_head = random_head(len(retokenized), teacher.vocab_size, retokenized, generator)
    scorer = SimpleNamespace(tokens=teacher, logits=lambda _: theirs_head.hidden @ theirs_head.weight.T)
    answers = Answers([answer], student, scorer, K, projector_of(ours, theirs))
    floors, bounds = answers.floors.with_tail(), answers.bounds
    assert (
        (floors <= bounds.ceilings + 1e-5).all()
        and (bounds.least <= bounds.likeliest + 1e-5).all()
        and bounds.is_odd.any()
    )
    assert (floors.logsumexp(dim=1) <= torch.nn.functional.pad(bounds.least, (1, -1)) + 1e-4).all()
    assert (bounds.ceilings.logsumexp(dim=1) >= -1e-4).all()

    head = random_head(len(answer), student.vocab_size, answer, generator)
    log_q = (head.hidden @ head.weight.T).log_softmax(dim=1)
    cells, target = answers.compared(log_q)
    for side in (cells, target):
        torch.testing.assert_close(side.with_tail().exp().sum(dim=1), torch.ones(len(answer)))
    twins = functools.cache(lambda own: [its for its, text in student.text.items() if text == student.text.get(own)])
    expected = torch.stack([row[twins(own) or [own]].logsumexp(dim=0) for row, own in zip(log_q, answer, strict=True)])
    torch.testing.assert_close(cells.sampled, expected, rtol=1e-5, atol=1e-5)


def random_scores(teacher, retokenized, k, generator):
    vocabulary = SharedVocabulary(teacher.vocab_size, tuple(teacher.stop_ids), merge_stops=True)
    head = random_head(len(retokenized), teacher.vocab_size, retokenized, generator)
    return top_symbols(head, k, torch.tensor(retokenized), vocabulary)


def test_the_logits_are_never_built(tables, projector_of):
    student, teacher, generator = tables["gpt2"], tables["smol"], torch.Generator().manual_seed(0)
    answer, projector = student.encode(TEXTS[0].encode() * 120), projector_of("gpt2", "smol")
    retokenized = VocabularyPair(student, teacher).retokenize(answer)
    head = random_head(len(answer), student.vocab_size, answer, generator)
    head.hidden.requires_grad_()
    with Recorder() as recorder:
        found = projector.project(answer, retokenized, random_scores(teacher, retokenized, K, generator))
        cells, sampling = (found.floors.ids.long(), found.bounds.folds), SamplingSpec(1, student.vocab_size)
        score_cells(head, torch.tensor(answer), *cells, sampling, projector.folding)["student_dist"].sum().backward()
    assert head.hidden.grad.any() and recorder.peak < len(answer) * student.vocab_size * 4 / 4


@pytest.mark.parametrize(("ours", "theirs", "times"), [("gpt2", "smol", 100), ("smol", "gpt2", 10)])
def test_the_longest_white_space_takes_memory_that_is_linear_in_its_bytes(tables, projector_of, ours, theirs, times):
    student, teacher, projector, peaks = tables[ours], tables[theirs], projector_of(ours, theirs), []
    longest = max(tables["smol"].text.values(), key=lambda piece: len(piece) * piece.isspace())
    for answer in (student.encode(longest * times), student.encode(longest * (times // 2))):
        retokenized = VocabularyPair(student, teacher).retokenize(answer)
        scores = random_scores(teacher, retokenized, 64, torch.Generator().manual_seed(0))
        tracemalloc.start()
        projector.project(answer, retokenized, scores)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(longest) == 81 and peaks[0] < min(2.2 * peaks[1], 20 * 2**20)


@pytest.mark.parametrize("name", NAMES)
def test_with_equal_tokenizers_the_teacher_reads_the_students_very_tokens(tables, name):
    table, rng = tables[name], random.Random(0)
    for answer in (mixed_answer(table, rng), rng.choices(sorted(table.text), k=300)):
        retokenized = VocabularyPair(table, table).retokenize(answer)
        assert [table.text[token] for token in retokenized] == [table.text[token] for token in answer]


@pytest.mark.parametrize("name", HUB)
def test_usual_text_gets_the_teachers_own_tokens(tables, tokenizers, name):
    for text in TEXTS[:5]:
        answer = tables["pieces"].encode(text.encode())
        assert VocabularyPair(tables["pieces"], tables[name]).retokenize(answer) == tokenizers[name].encode(text)


def test_sentencepiece_splits_as_its_library_does_without_the_space_in_front(tables, trained):
    library = trained[1]
    for text in TEXTS[:5]:
        assert tables["pieces"].encode(f" {text}".encode()) == library.encode(text)
    assert [library.id_to_piece(token) for token in tables["pieces"].encode(b"a\xff")] == ["a", "<0xFF>"]


def test_an_odd_spelling_is_cut_for_the_teacher_too(tables, tokenizers):
    answer = tokenizers["gpt2"].convert_tokens_to_ids(["Ġst", "amps", "Ġ8", "06"])
    retokenized = VocabularyPair(tables["gpt2"], tables["smol"]).retokenize(answer)
    assert tokenizers["smol"].tokenize(" stamps") == ["Ġstamps"]
    assert tokenizers["smol"].convert_ids_to_tokens(retokenized) == ["Ġst", "amps", "Ġ", "8", "0", "6"]


def test_a_byte_that_the_teacher_would_drop_is_named(tables, tokenizers):
    assert tokenizers["smol"].decode(tokenizers["smol"].encode("a\x04b")) == "ab"
    with pytest.raises(Unspellable, match="0x04"):
        VocabularyPair(tables["gpt2"], tables["smol"]).retokenize(tokenizers["gpt2"].encode("a\x04b"))


def test_tags_are_text_and_control_tokens_go_by_name(tables, tokenizers):
    tokenizer, smol = AutoTokenizer.from_pretrained(HUB["gpt2"]), tokenizers["smol"]
    special = [AddedToken(name, special=True) for name in ("<think>", "<|im_start|>", "<|vision|>")]
    tokenizer.add_tokens([*special, AddedToken("<tool_call>", rstrip=True)])
    answer, text = tokenizer.encode("<|im_start|><think>a<|vision|> b<tool_call>"), "<think>a b<tool_call>"
    retokenized = VocabularyPair(token_bytes(tokenizer), tables["smol"]).retokenize([*answer, len(tokenizer)])
    assert retokenized == smol.encode(f"<|im_start|>{text}")
    back = VocabularyPair(tables["smol"], token_bytes(tokenizer)).retokenize(smol.encode(f"{text} \n<|im_end|>"))
    expected = ["<think>", "a", "Ġb", "<tool_call>", "Ġ", "Ċ", "<|endoftext|>"]
    assert tokenizer.convert_ids_to_tokens(back) == expected


def wrapped(model, **parts):
    backend = Tokenizer(model)
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_a_unigram_model_that_finds_its_stop_token_in_text():
    pieces = ["<unk>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    tokenizer = wrapped(model, pre_tokenizer=pre_tokenizers.Metaspace(), normalizer=normalizers.Lowercase())
    found = tokenizer.convert_ids_to_tokens(token_bytes(tokenizer).encode(b"aA a</s>"))
    assert found == ["a", "<0x41>", "▁a", "<0x3C>", "<0x2F>", "<0x73>", "<0x3E>"]


def test_settings_for_training_a_tokenizer_do_not_reach_an_answer():
    plain = byte_level(64, 0)
    setup = json.loads(plain.backend_tokenizer.to_str())
    setup["model"]["dropout"], setup["pre_tokenizer"]["pretokenizers"][0]["add_prefix_space"] = 0.9, True
    backend = Tokenizer.from_str(json.dumps(setup))
    backend.enable_truncation(2)
    changed = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    assert token_bytes(changed).encode(b"abcd dcba 123") == plain.encode("abcd dcba 123")


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: wrapped(models.WordPiece({"a": 0, "##a": 1, "[UNK]": 2})), "WordPiece"),
        (lambda: wrapped(models.BPE({"a": 0, "a</w>": 1}, [], end_of_word_suffix="</w>")), "drops the spaces"),
        (lambda: wrapped(models.Unigram([("<unk>", 0.0), ("▁a", -1.0)], 0)), "byte fallback"),
        (lambda: LlamaTokenizer(vocab={"<unk>": 0, "<s>": 1, "</s>": 2, "Ġa": 3}, merges=[]), "byte fallback"),
        (ByT5Tokenizer, "no tokenizer.json"),
    ],
)
def test_tokenizers_whose_bytes_cannot_be_known(make, why):
    with pytest.raises(UnknownBytes, match=why):
        token_bytes(make())
