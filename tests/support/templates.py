"""Small chat templates of our own, each with an awkward habit of a real family, and a tokenizer for them."""

import functools
import json

import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.byte_models import save_with

SPECIAL = ["<eos>", "<start>", "<end>", "<pad>", "<lane>", "<body>", "<done>", "<ask>", "<user>", "<seen>", "</reply>"]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
_TOOLS = "{% if tools %}<start>tools:{{ tools | map(attribute='function.name') | join(',') }}<end>{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_OPEN = "{% if add_generation_prompt %}<start>assistant:OPENING{% endif %}"


def _turns(answer, opening=""):
    body = "{% if m.role == 'assistant' %}" + answer + _CALLS + "{% else %}{{ m.content }}{% endif %}"
    loop = "{% for m in messages %}<start>{{ m.role }}:" + body + "<end>{% endfor %}"
    return _TOOLS + loop + _OPEN.replace("OPENING", opening)


PLAIN = _turns("{{ m.content }}")
_THOUGHT = "{% if loop.last %}{{ '<think>\\n' ~ (m.reasoning_content or '') ~ '\\n</think>\\n\\n' }}{% endif %}"
# Only the last turn keeps its thought.
FORGETFUL = _turns(_THOUGHT + "{{ m.content }}")
THINKING = _turns(_THOUGHT + "{{ m.content }}", "{{ '<think>\\n' }}")
NOT_THINKING = _turns(_THOUGHT + "{{ m.content }}", "{{ '<think>\\n\\n</think>\\n\\n' }}")
# Its prompts open a thought, and it keeps none.
STRIPPING = _turns("{{ m.content.split('</think>')[-1] }}", "{{ '<think>\\n' }}")
CLOSED = _turns("</think>{{ m.content.split('</think>')[-1] }}", "</think>")
WRAPPED = _turns("{{ m.content }}</reply>")
# A header within the assistant's turn, and three ways to end it.
LANES = (
    _TOOLS + "{% for m in messages %}<start>{{ m.role }}"
    "{% if m.role != 'assistant' %}<body>{{ m.content }}<end>"
    "{% elif 'tool_calls' in m %}<lane>call<body>" + _CALLS + "<ask>"
    "{% else %}{% if 'thinking' in m %}<lane>mind<body>{{ m.thinking }}<end><start>assistant{% endif %}"
    "<lane>final<body>{{ m.content }}{{ '<done>' if loop.last else '<end>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant{% endif %}"
)
LANE_STOPS = ("<done>", "<ask>")
# Only the next speaker's token ends a turn.
UNCLOSED = (
    _TOOLS + "{% for m in messages %}{{ {'assistant': '<start>', 'tool': '<seen>'}.get(m.role, '<user>') }}"
    "{{ m.content }}" + _CALLS + "{% endfor %}{% if add_generation_prompt %}<start>{% endif %}"
)
# The system prompt moves to the latest question.
MOVING = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<user>"
    "{% if m is sameas asked[-1] and messages[0].role == 'system' %}{{ messages[0].content }}; {% endif %}"
    "{{ m.content }}<start>{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
OF_PARTS = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
OF_TEXT_ARGUMENTS = PLAIN.replace("c.function.arguments | tojson", "'' + c.function.arguments")
TAGGED_CALLS = PLAIN.replace("[{{ c.function.name }} ", "<ask>{{ c.function.name }}").replace("tojson }}]", "tojson }}")
OTHER_CALLS = PLAIN.replace("[{{ c.function.name }} ", "<lane>{{ c.function.name }}(").replace(
    "tojson }}]", "tojson }})"
)
NO_SYSTEM = PLAIN.replace("m in messages", "m in messages if m.role != 'system'")
NO_CALLS = PLAIN.replace(_CALLS, "")
ONE_CALL = PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
NO_TOOLS = PLAIN.replace(_TOOLS, "")
NO_ANSWERS = PLAIN.replace("m in messages", "m in messages if m.role != 'assistant'")
COUNTING = _turns("{{ m.content | length }}:{{ m.content }}")
RAW = "{% for m in messages %}{{ m.content }}{% endfor %}"
PROMPTS_ONLY = "{% for m in messages %}Q: {{ m.content }} {% endfor %}A:"


@functools.cache
def _backend(lines):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(lines, trainer)
    backend.add_tokens(["<think>", "</think>"])
    return backend.to_str()


def tokenizer_with(template, stop="<end>", words="user assistant system tool final call mind tools add The Nile Hm"):
    backend = Tokenizer.from_str(_backend((words, *words.split(), "\n\n")))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=stop, pad_token="<pad>", chat_template=template)


def save_model_with(folder, template, seed, stops=("<end>",), **options):
    """The first of `stops` is the tokenizer's."""
    tokenizer = tokenizer_with(template, stops[0], **options)
    save_with(folder, tokenizer, seed, template, max_position_embeddings=1024)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}))
    return str(folder)


def turn(role, content="", **more):
    return {"role": role, "content": content} | more


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": each}} for each in arguments]
    return turn("assistant", tool_calls=calls)


def save_rows(path, rows):
    """With the nulls that a table gives each message for the keys of the others."""
    names = dict.fromkeys(name for row in rows for name in row)
    pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path)
    return str(path)
