"""From a batch's tensors to the page: an answer has its true length and its true end."""

import random
import re
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.tiny_models import make_tokenizer
from verl_opd.integration.driver.scored_batch import ScoredBatch
from verl_opd.integration.worker.report import RankReport
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder, Sample, Step


def stored_sample(tokenizer, ids, disagreement):
    fields = {"prompts": ids[:1], "responses": ids, "loss_mask": [1] * len(ids)}
    data = TensorDict({name: torch.tensor([values]) for name, values in fields.items()}, batch_size=1)
    record = torch.zeros(len(ids), 3)
    record[:, 1] = torch.tensor(disagreement)
    batch = ScoredBatch(data, ["row"], [RankReport(records={"row": record})], SimpleNamespace(teachers=["teacher"]))
    return batch.samples("train", 1, tokenizer)[0]


def page_of(folder, sample):
    RunFolder(folder).add_step(Step(1, {}, [sample]))
    return write_report([folder]).read_text(encoding="utf-8")


@pytest.mark.parametrize("length", [2001, 2048, 2049, 20_000])
def test_the_page_has_the_first_1500_tokens_and_the_last_500(tmp_path, length):
    tokenizer = make_tokenizer()
    words = [f"w{number}" for number in random.Random(length).choices(range(80), k=length)]
    disagreement = [0.0] * 1600 + [2.0] * (length - 1600)
    html = page_of(tmp_path, stored_sample(tokenizer, tokenizer.convert_tokens_to_ids(words), disagreement))
    shown = re.findall(r'<span class="\w+" title="(.*?)"> ?(w\d+)<', html)
    right = list(zip(disagreement, words, strict=True))
    assert [(float(value), word) for value, word in shown] == right[:1500] + right[-500:]
    assert f"<span>{length:,} tokens" in html and f"{length - 2000:,} tokens not shown" in html
    mean = float(re.search(r"mean disagreement ([\d.]+)", html)[1])
    assert mean == pytest.approx(2 * (length - 1600) / length, abs=0.01)


@pytest.mark.parametrize("shift", range(4))
def test_a_cut_inside_a_character_breaks_none(shift):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    text = "a" * shift + "😀" * 600 + "z" * shift
    ids = tokenizer.encode(text)
    sample = stored_sample(tokenizer, ids, [0.0] * len(ids))
    # A character belongs to its last byte.
    assert "".join(sample.tokens[:1536]) == "a" * shift + "😀" * ((1536 - shift) // 4)
    assert "".join(sample.tokens[1536:]) == "😀" * 128 + "z" * shift


def test_an_answer_that_was_stored_cut_and_without_its_length_is_not_given_an_end(tmp_path):
    html = page_of(tmp_path, Sample("train", "Hi", ["a"] * 2048, [0.0] * 2048, None))
    assert "at least 2,048 tokens" in html and "The rest, if any, was not stored" in html
    assert "tokens not shown" not in html
