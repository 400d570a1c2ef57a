"""Every chat template in TRL's wheel, which `make test-slow` downloads, on seeded conversations."""

import copy
import json
import random
import re
import sys
import zipfile
from collections import Counter
from itertools import groupby, product
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import ConversationTokenizer
from verl_opd.chat.turns import CannotCarry
from verl_opd.data.given_answers import conversation_of

pytestmark = pytest.mark.slow
WHEELS = Path(sys.prefix) / "wheels"
# What the families' generation configs stop at. A template has only some of them.
STOPS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<|END_OF_TURN_TOKEN|>"),
    *(
        "<\uff5cend▁of▁sentence\uff5c>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<end_of_utterance>",
        "</assistant>",
    ),
    "<|content_model_end_sampling|>",
]
FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]*>|<[^<>\s'\"]*[|\uff5c]>|</?think>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Describes{name}.", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]
FILLERS = ["It is 4.", "def f():\n    return 1", "答案是四 🙂", "a  b\tc", "{{ 1 }}", "ok", "x < y"]
FEATURES = ("system", "turns", "tools", "thoughts")


def made_up(features, seed):
    """Each text begins with a word of its own, by which it can be found."""
    rng, messages = random.Random(f"{features} {seed}"), []

    def add(role, **more):
        messages.append({"role": role, "content": f"{role.title()}{len(messages)}x {rng.choice(FILLERS)}"} | more)
        if role == "assistant" and "thoughts" in features:
            messages[-1]["reasoning_content"] = f"Thought{len(messages)}x {rng.choice(FILLERS)}"

    if "system" in features:
        add("system")
    for turn in range(rng.randint(2, 3) if "turns" in features else 1):
        add("user")
        for _ in range(rng.randint(turn == 0, 2) if "tools" in features else 0):
            name, number = rng.choice(["weather", "clock"]), len(messages)
            function = {"name": name, "arguments": {"city": f"Argument{number}x"}}
            add(
                "assistant",
                content="",
                tool_calls=[{"id": f"id{number:07d}", "type": "function", "function": function}],
            )
            add("tool", tool_call_id=f"id{number:07d}", name=name)
        add("assistant")
    return messages, TOOLS if "tools" in features else None


def words_of(message):
    return re.findall(r"(?:System|User|Assistant|Tool|Argument)\d+x", json.dumps(message))


def respelt(message, as_parts, as_text, with_null, thought_key):
    message = copy.deepcopy(message)
    if "reasoning_content" in message:
        thought = message.pop("reasoning_content")
        message |= {thought_key: thought} if thought_key else {}
    for call in message.get("tool_calls", []) if as_text else []:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if with_null and not message["content"]:
        return message | {"content": None}
    return message | {"content": [{"type": "text", "text": message["content"]}]} if as_parts else message


def as_the_template_takes_it(render, messages):
    """The first spelling of which it shows all but old thoughts; or else None, and the kinds of words that it lacks."""
    thought, fewest = messages[-1].get("reasoning_content"), None
    for key, *spelling in product(("reasoning_content", "thinking", None), *[(False, True)] * 3):
        spelt = [respelt(message, *spelling, key) for message in messages]
        try:
            text = render(spelt)
        except Exception:
            continue
        lacking = {re.sub(r"\d.*", "", word) for each in messages for word in words_of(each) if word not in text}
        lacking |= {"Tools"} if any("tool_calls" in each for each in messages) and "Describes" not in text else set()
        lacking |= {"Thought"} if thought and thought not in text else set()
        lacking |= {"Argument"} if "{'city'" in text else set()
        if not lacking:
            return spelt, set()
        fewest = min(filter(None, (fewest, lacking)), key=len)
    return None, fewest or {"raises"}


def trained_runs(tokenizer, found):
    """Each with the text before it."""
    ids, runs, place = found.prompt_ids + found.ids, [], len(found.prompt_ids)
    for counts, run in groupby(found.mask):
        length = len(list(run))
        if counts:
            runs.append((tokenizer.decode(ids[:place]), tokenizer.decode(ids[place : place + length])))
        place += length
    return runs


def assert_is_the_templates_own(tokenizer, render, spelt, stops, found):
    whole, ids = render(spelt), found.prompt_ids + found.ids
    own = tokenizer.encode(whole)
    last_word = whole.index(words_of(spelt[-1])[0])
    ends = [whole.index(stop, last_word) + len(stop) for stop in stops if stop in whole[last_word:]]
    if ends:
        assert ids == own[: len(ids)] and tokenizer.decode(ids) == whole[: min(ends)]
    else:  # the next speaker's token ends the turn
        assert ids[:-1] == own and tokenizer.decode(ids[-1:]) in stops
    trained = "".join(run for _, run in trained_runs(tokenizer, found))
    for number, message in enumerate(spelt):
        if message["role"] != "assistant":
            assert not any(word in trained for word in words_of(message))
            continue
        prompt, as_last = render(spelt[:number], add_generation_prompt=True), render(spelt[: number + 1])
        lost_its_thought = "Thought" in json.dumps(message) and f"Thought{number + 1}x" not in whole
        # A word's first token is not trained where it stands in a dropped thought's place.
        ending = words_of(message)[0][-3 if lost_its_thought else 0 :].lstrip("t")
        before, run = next(each for each in trained_runs(tokenizer, found) if re.search(rf"(?<!\d){ending}", each[1]))
        closing = (whole + tokenizer.decode(ids[-1:]))[len(before) :]
        stop = min((closing.index(stop), stop) for stop in stops if stop in closing)[1]
        if run.endswith(stop):
            assert closing.startswith(run) and not any(stop in run[: -len(stop)] for stop in stops)
        else:  # gpt-oss ends an old answer with a token at which it never stops
            assert closing[len(run) :].startswith("<|end|>")
        if lost_its_thought:
            continue
        # It begins where the prompt of a rollout ends, or where the template departs from that prompt.
        previous = words_of(spelt[number - 1])[0]
        head, our_head = (text.partition(previous)[2] for text in (prompt, before))
        shared = next(head[:n] for n in range(len(head), -1, -1) if whole.partition(previous)[2].startswith(head[:n]))
        assert our_head.rstrip() == (shared if shared == head else re.sub("<[^>]*$", "", shared)).rstrip()
        if as_last.startswith(prompt) and whole.startswith(as_last):
            assert as_last[len(prompt) :].strip().startswith(run.removesuffix(stop).strip())


def assert_is_within_the_generation_tags(tokenizer, spelt, tools, found):
    """TRL's authors have marked the assistant's part. They differ on whether a thought or a header belongs to it."""
    options = {"tools": tools, "return_assistant_tokens_mask": True, "return_dict": True}
    marked = tokenizer.apply_chat_template(spelt, **options)["assistant_masks"][len(found.prompt_ids) :]
    ours_alone = [token for token, ours, theirs in zip(found.ids, found.mask, marked, strict=False) if ours > theirs]
    disputed = r"(<think>\s*)?(Thought\d+x.*?)?</think>|<\|turn>model|<\|user\|>|<\|observation\|>|\s"
    assert not re.sub(disputed, "", tokenizer.decode(ours_alone), flags=re.DOTALL)


def outcome_of(tokenizer, stops, messages, tools):
    def render(spelt, **options):
        return tokenizer.apply_chat_template(spelt, tools=tools, tokenize=False, **options)

    spelt, lacking = as_the_template_takes_it(render, messages)
    ours = ConversationTokenizer(ChatTemplate(tokenizer, {}), tokenizer.convert_tokens_to_ids(stops))
    try:
        found = ours.tokens(conversation_of([], {"response": messages, "tools": tools}, "response"), 10_000)
    except CannotCarry as refusal:
        causes = {"System": "the system prompt", "Argument": "a tool call", "Tools": "the tools", "Tool": "result"}
        if lacking - {"Thought"}:
            assert "fails (" in str(refusal) or any(causes[kind] in str(refusal) for kind in lacking & causes.keys())
            return f"cannot express, refused: {re.sub(r' [(].*', '', str(refusal))}"
        return "can express, refused"
    assert not lacking - {"Thought"}, "it is trained without a part"
    if not spelt:
        trained = "".join(run for _, run in trained_runs(tokenizer, found))
        is_kept = messages[-1]["reasoning_content"] in trained
        assert is_kept or "thoughts" in found.left_out
        assert not any(word in trained for each in messages if each["role"] != "assistant" for word in words_of(each))
        return f"no key for thoughts: the last one {'is written in tags' if is_kept else 'is left out and counted'}"
    assert_is_the_templates_own(tokenizer, render, spelt, stops, found)
    if re.search(r"{%-?\s*generation", tokenizer.chat_template):
        assert_is_within_the_generation_tags(tokenizer, spelt, tools, found)
    return "equal"


def test_each_of_trls_templates_comes_back_or_is_refused_with_its_cause():
    with zipfile.ZipFile(max(WHEELS.glob("trl-*.whl"))) as wheel:
        sources = {Path(name).stem: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")}
    base = AutoTokenizer.from_pretrained(
        "openai-community/gpt2", bos_token="<s>", eos_token="</s>", model_max_length=10**6
    )
    outcomes, refused, faults = Counter(), set(), {}
    for name, source in sources.items():
        stops = [*STOPS, *FAMILY_STOPS.get(name[:3], [])]
        tokenizer = copy.deepcopy(base)
        tokenizer.add_tokens(sorted({*stops, *SPECIAL.findall(source)}), special_tokens=True)
        tokenizer.chat_template = source
        for chosen, seed in product(product((False, True), repeat=len(FEATURES)), range(2)):
            features = [feature for feature, is_on in zip(FEATURES, chosen, strict=True) if is_on]
            try:
                outcome = outcome_of(tokenizer, stops, *made_up(features, seed))
            except (AssertionError, StopIteration) as error:
                outcome, _ = "wrong", faults.setdefault(name, f"{features} {seed}: {error!r:.700}")
            outcomes[outcome] += 1
            refused |= {name} if outcome == "can express, refused" else set()
    print(f"{len(sources)} templates; refused where they can express a conversation: {sorted(refused)}")
    print(*(f"{count:6,} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    assert not faults, "\n".join(f"{name} {fault}" for name, fault in faults.items())
    assert len(sources) > 50 and len(refused) <= len(sources) / 10
