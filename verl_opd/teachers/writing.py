"""Has a teacher behind a URL write answers. vLLM and SGLang both take token ids at /v1/completions."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from verl_opd.services.service import GaveUp, Service, Transient
from verl_opd.teachers.connection import ApiKey, RequestRefused, TeacherConnection
from verl_opd.teachers.identity import Identity, IdentityWatch
from verl_opd.teachers.probe import choose_model, identify, small_question
from verl_opd.teachers.reply import TeacherError
from verl_opd.teachers.routes import ROUTES
from verl_opd.teachers.served_models import ServedModel, list_models

_SLOWEST_TOKENS_A_SECOND = 2
_MOST_BYTES_A_TOKEN = 256
_CHECKS_A_DEADLINE = 20


@dataclass(frozen=True)
class Written:
    text: str  # without the stop token
    has_stopped: bool
    token_ids: list[int] | None = None  # where they were asked for, and the server gives them


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]


class UrlWriter:
    """`find_model` comes first."""

    identity: Identity
    _watch: IdentityWatch

    def __init__(self, name: str, url: str, key: ApiKey, timeout: float, retries: int) -> None:
        self._connection, self._timeout = TeacherConnection(url, key), timeout
        self.service = Service(f"the teacher {name} at {self._connection.url}", retries, timeout, self._check)
        self._kind, self._model = "", ServedModel("")

    async def find_model(self, model_path: str, served_model_name: str | None) -> ServedModel:
        impatient = Service(self.service.name, retries=2, timeout=min(60, self._timeout), check=None)
        try:
            self._kind, models = await impatient.call(lambda: list_models(self._connection))
            self._model = choose_model(models, model_path, served_model_name, self._connection.url)
            *_, route = ROUTES[self._kind].values()
            self.identity = Identity(self._model.id, self._model.root)
            with suppress(GaveUp):  # a server that cannot score may still write
                self.identity = await identify(self._connection, impatient, route, self._model)
        except GaveUp as failure:
            raise TeacherError(f"The teacher at {self._connection.url} {failure}") from None
        finally:
            await self.close()
        probe = small_question(self._model.id, self._model.parent is not None, 0, self.identity.probe_ids)
        self._watch = IdentityWatch(self._connection, self.identity, route, probe)
        return self._model

    async def _check(self) -> None:
        await self._watch.check()

    async def write(self, prompt: list[int], sampling: dict[str, Any]) -> Written:
        """It waits out an outage, however long."""
        # Some tokenizers call <think> special.
        payload = sampling | {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        payload |= {"model": self._model.id, "prompt": prompt}
        if self._kind == "sglang" and self._model.parent:
            payload["lora_path"] = self._model.id
        patience = 1 + sampling["max_tokens"] / _SLOWEST_TOKENS_A_SECOND / self._timeout
        try:
            return await self._watch.confirmed(
                self.service, lambda: self.service.call(lambda: self._watch.stamped(self._ask(payload)), patience)
            )
        except GaveUp as failure:
            raise TeacherError(f"A request to {self.service.name} {failure}") from None

    async def _ask(self, payload: dict[str, Any]) -> Written:
        try:
            # With the answer's ids, vLLM returns the prompt's too.
            tokens = payload["max_tokens"] + (len(payload["prompt"]) if payload.get("return_token_ids") else 0)
            body = await self._connection.send("/v1/completions", payload, _MOST_BYTES_A_TOKEN * tokens)
            (choice,) = msgspec.json.decode(body, type=_Reply).choices
        except RequestRefused as refusal:
            if refusal.status != 404:  # as a gateway answers while it has no server behind it
                raise
            raise Transient(f"it {refusal.cause_text}") from None
        except (msgspec.DecodeError, ValueError) as error:
            raise Transient(f"its reply is not one completion ({error})") from None
        if choice.finish_reason not in ("stop", "length"):
            raise Transient(f"it broke an answer off, with finish_reason={choice.finish_reason}")
        return Written(choice.text, choice.finish_reason == "stop", choice.token_ids)

    async def keep_in_touch(self, deadline: float) -> None:
        """An answer may take longer than the deadline for an outage, and then only this shows the server alive."""
        while True:
            try:
                await self.service.call(self._watch.check_name)
            except GaveUp as failure:
                self.service.note_obstacle(str(failure))
            await asyncio.sleep(deadline / _CHECKS_A_DEADLINE)

    async def close(self) -> None:
        await self._connection.close()
