"""Tiny random models whose tokenizers split the same few letters in different ways."""

import io
import json
import random
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, LlamaConfig, LlamaForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast

from tests.support.tiny_models import load_model, save_model

SPECIAL = ["<eos>", "<start>", "<end>", "<pad>"]
TEMPLATE = "{% for message in messages %}<start>{{ message['content'] }}<end>{% endfor %}<start>"
OTHER_TEMPLATE = "<start>cab<end>" + TEMPLATE


def texts(count, seed, letters="abcd", longest=4):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices(rng.choice([letters, letters, "123"]), k=rng.randint(1, 4)))

    return [" ".join(word() for _ in range(rng.randint(2, longest))) for _ in range(count)]


def byte_level(size, seed, *, letters="abcd", splits_digits=False, special=SPECIAL, stop="<end>"):
    backend, steps = Tokenizer(models.BPE()), [pre_tokenizers.Digits(individual_digits=True)] * splits_digits
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special, show_progress=False)
    backend.train_from_iterator(texts(200, seed, letters), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=stop, pad_token="<pad>")


def train_sentencepiece(folder, lines, size, kind="bpe"):
    """As Llama 2's was made: digits apart, a space in front, and a byte fallback."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "tokenizer.model").write_bytes(model.getvalue())
    return LlamaTokenizer.from_pretrained(folder), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def save_with(folder, tokenizer, seed, template=TEMPLATE, padding=0, **config):
    save_model(folder, seed, eos_token_id=tokenizer.eos_token_id, vocab_size=len(tokenizer) + padding, **config)
    tokenizer.chat_template = template
    (Path(folder) / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_writer(folder, tokenizer, prompt, answers, chances, seed):
    """A tiny model that has learnt to follow the ids of `prompt` with each of `answers` by its chance."""
    sizes = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 1, "initializer_range": 0.05}
    torch.manual_seed(seed)
    Path(folder).mkdir(parents=True)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    heads = {"num_attention_heads": 2, "intermediate_size": 64, "bos_token_id": None}
    model, steps = LlamaForCausalLM(LlamaConfig(**sizes, **tokens, **heads)), 250
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        (-torch.tensor(chances) @ log_chances(model, prompt, answers)).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def log_chances(model, prompt, answers):
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in answers], True, -1)
    ids = torch.cat([torch.tensor(prompt).expand(len(answers), -1), labels.clamp(min=0)], dim=1)
    hidden = model.model(ids).last_hidden_state[:, len(prompt) - 1 : -1][labels >= 0]
    each = -torch.nn.functional.cross_entropy(model.lm_head(hidden), labels[labels >= 0], reduction="none")
    return torch.stack([part.sum() for part in each.split(list(map(len, answers)))])


def save_renumbered(folder, source, tokenizer):
    """The same model, with its ids shuffled."""
    model, setup = load_model(source), json.loads(tokenizer.backend_tokenizer.to_str())
    new_ids = torch.randperm(len(tokenizer), generator=torch.Generator().manual_seed(0))
    setup["model"]["vocab"] = {token: int(new_ids[old]) for token, old in tokenizer.get_vocab().items()}
    setup["added_tokens"] = [added | {"id": int(new_ids[added["id"]])} for added in setup["added_tokens"]]
    backend = Tokenizer.from_str(json.dumps(setup))
    renumbered = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token, pad_token="<pad>")
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data = layer.weight.data[new_ids.argsort()]
    model.config.eos_token_id = model.generation_config.eos_token_id = renumbered.eos_token_id
    renumbered.chat_template = tokenizer.chat_template
    model.save_pretrained(folder)
    renumbered.save_pretrained(folder)
    return str(folder)


def save_all(root):
    """Only the student has <note>, and only `teacher` <other> and padding. `sibling` has the student's ids."""
    ours = byte_level(64, 0, special=[*SPECIAL, "<note>"])
    plain = byte_level(64, 0)
    theirs = byte_level(
        48, 1, splits_digits=True, special=["<pad>", "<end>", "<other>", "<start>", "<eos>"], stop="<eos>"
    )
    pieces, _ = train_sentencepiece(root / "trained", texts(300, 2), 298)
    pieces.add_tokens([AddedToken(name, special=True) for name in ("<start>", "<end>")])
    pieces.pad_token = "<unk>"
    folders = {
        "student": save_with(root / "student", ours, 1),
        "sibling": save_with(root / "sibling", ours, 2),
        "teacher": save_with(root / "teacher", theirs, 3, OTHER_TEMPLATE, padding=4, hidden_size=96),
        "digits": save_with(root / "digits", byte_level(48, 1, splits_digits=True), 8, OTHER_TEMPLATE),
        "pieces": save_with(root / "pieces", pieces, 4),
        "lacks_d": save_with(root / "lacks_d", byte_level(40, 1, letters="abc"), 5),
        "plain_student": save_with(root / "plain_student", plain, 6),
        "plain_teacher": save_with(root / "plain_teacher", plain, 7, hidden_size=96),
    }
    # For bf16, whose rounding the others' large weights would amplify.
    for name, tokenizer, seed in (("student", ours, 9), ("digits", byte_level(48, 1, splits_digits=True), 10)):
        folders[f"gentle_{name}"] = save_with(root / f"gentle_{name}", tokenizer, seed, initializer_range=0.08)
        load_model(folders[f"gentle_{name}"]).bfloat16().float().save_pretrained(folders[f"gentle_{name}"])
    return folders | {"renumbered": save_renumbered(root / "renumbered", folders["plain_teacher"], plain)}
