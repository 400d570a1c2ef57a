"""The prompts of the published recipes. Scores depend on their exact wording, so it is kept to the letter."""

from dataclasses import dataclass

from verl_opd.data.messages import Message


@dataclass(frozen=True)
class Template:
    """Text around a question, and a system message to put before it."""

    before: str = ""
    after: str = ""
    system: str | None = None
    # The text is the whole prompt, for a chat template that adds nothing.
    raw: bool = False

    def apply(self, messages: list[Message]) -> list[Message]:
        """Wrap the user's last message. Raises ValueError if the conversation leaves no place for the template."""
        place = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=None)
        if place is None:
            raise ValueError("it wraps the user's question, and no message has the role 'user'")
        earlier, question = messages[:place], messages[place]
        if self.raw and earlier:
            raise ValueError(f"it takes a single question, and this prompt has {len(messages)} messages")
        if self.system is not None:
            if any(message["role"] in ("system", "developer") for message in messages):
                raise ValueError("it adds a system message, and this prompt has one already")
            earlier.insert(0, {"role": "system", "content": self.system})
        wrapped = question | {"content": self.before + question["content"] + self.after}
        return [*earlier, wrapped, *messages[place + 1 :]]


TEMPLATES = {
    # NeMo-RL's chain-of-thought prompt. The model really sees two backslashes there.
    "boxed": Template(
        before="Think step-by-step to solve the following problem. Output your answer inside of \\\\boxed{} tags.:\n",
        after="\n\nLet's think step-by-step",
    ),
    # The two prompts of Dr. GRPO (sail-sg/understand-r1-zero, train_zero_math.py).
    "qwen_math": Template(system="Please reason step by step, and put your final answer within \\boxed{}."),
    "r1": Template(
        before=(
            "A conversation between User and Assistant. The User asks a question, and the Assistant solves it. "
            "The Assistant first thinks about the reasoning process in the mind and then provides the User with the "
            "answer. The reasoning process is enclosed within <think> </think> and answer is enclosed within "
            "<answer> </answer> tags, respectively, i.e., <think> reasoning process here </think> "
            "<answer> answer here </answer>.\nUser: "
        ),
        after="\nAssistant: <think>",
        raw=True,
    ),
}
