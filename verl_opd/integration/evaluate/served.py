"""A teacher behind a URL, in the shape of the client that verl's agent loops call."""

from typing import Any

from verl.workers.rollout.replica import TokenOutput

from verl_opd.teachers.writing import UrlWriter

_SENT = ("temperature", "top_p", "top_k", "repetition_penalty", "stop_token_ids", "max_tokens")


class ServedClient:
    def __init__(self, server: UrlWriter, tokenizer: Any, stop_ids: list[int], rollout: Any) -> None:
        self._server, self._tokenizer, self._stop_ids = server, tokenizer, stop_ids
        self._answer_length, self._context = rollout.response_length, rollout.max_model_len

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any
    ) -> TokenOutput:
        # A server would take min_p from the model's generation config.
        sampling = {"min_p": 0.0, "max_tokens": min(self._answer_length, self._context - len(prompt_ids))}
        sampling |= {name: sampling_params[name] for name in _SENT if name in sampling_params}
        answer = await self._server.write(list(prompt_ids), sampling | {"return_token_ids": True})
        ids = list(answer.token_ids or self._tokenizer.encode(answer.text, add_special_tokens=False))
        if answer.has_stopped and not (ids and ids[-1] in self._stop_ids):
            ids.append(self._tokenizer.eos_token_id)
        return TokenOutput(token_ids=ids, extra_fields={"min_global_steps": 0, "max_global_steps": 0})
