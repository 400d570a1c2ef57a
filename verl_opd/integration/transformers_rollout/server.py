"""The Ray actor that plays the part of verl's vLLM server, on a transformers model."""

import asyncio
import hashlib
import math
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import TokenOutput

from verl_opd.config.lookups import frees_memory
from verl_opd.config.memory.serving import SCORED_PER_BATCH, batch_on_transformers
from verl_opd.config.memory.shapes import shape_of
from verl_opd.config.model_files import stop_ids_of
from verl_opd.integration.transformers_rollout import accelerator
from verl_opd.integration.transformers_rollout.decoding import Request, decode, decode_without_cache, decodes_exactly
from verl_opd.integration.transformers_rollout.sampling import Sampling
from verl_opd.integration.transformers_rollout.weights import Weights, load_model

_GATHER_SECONDS = 0.05  # requests that arrive this close together share a batch
_HOST = torch.device("cpu")


class TransformersServer:
    def __init__(self, config: Any, model_config: Any, replica_rank: int, device: str) -> None:
        self._config, self._device = config, torch.device(device)
        self._replica_rank = replica_rank
        model_config = omega_conf_to_dataclass(model_config)
        self._processor = model_config.processor
        # All work on the model runs here in turn, so its weights never change or move under a batch.
        self._model_thread = ThreadPoolExecutor(1)
        self._model_thread.submit(self._load, model_config, PrecisionType.to_dtype(config.dtype)).result()
        self._stop_ids = stop_ids_of(model_config.tokenizer, model_config.generation_config)
        text_config = model_config.hf_config.get_text_config()
        self._context = config.max_model_len or getattr(text_config, "max_position_embeddings", sys.maxsize)
        self._version: int | None = None
        self._times_seen: Counter[bytes] = Counter()
        self._waiting: dict[Request, asyncio.Future[None]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._is_paused = self._reject_while_paused = self._is_asleep = False
        self._state_changed = asyncio.Event()

    def _load(self, model_config: Any, dtype: torch.dtype) -> None:
        accelerator.prepare_for_decoding(self._device)
        self._model = load_model(model_config, dtype)
        self._weights, self._shape = Weights(self._model), shape_of(self._model)
        self._weights.move_to(self._device)
        self._decode = decode if decodes_exactly(self._model) else decode_without_cache
        share = self._config.gpu_memory_utilization * accelerator.card_bytes(self._device)
        self._room = share - self._model.get_memory_footprint()

    async def _on_the_model(self, work: Callable[..., None], *arguments: Any) -> None:
        await asyncio.wrap_future(self._model_thread.submit(work, *arguments))

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        request_id: str,
        image_data: list[Any] | None = None,
        video_data: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> TokenOutput:
        if video_data:
            raise NotImplementedError("The transformers rollout takes text and images, not video.")
        while self._is_paused or self._is_asleep:
            if self._is_paused and self._reject_while_paused:
                return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": self._version})
            await self._state_changed.wait()
        params = dict(sampling_params)
        wants_log_probs = params.pop("logprobs", False)
        request = self._request(list(prompt_ids), params)
        if image_data:
            self._add_images(request, image_data, mm_processor_kwargs or {})
        version = self._version
        done = self._waiting[request] = asyncio.get_running_loop().create_future()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._serve())
        await done
        return TokenOutput(
            token_ids=request.token_ids,
            log_probs=request.log_probs if wants_log_probs else None,
            stop_reason="completed" if request.finished else "aborted",
            extra_fields={"global_steps": version, **request.prompt_scores},
        )

    def _request(self, prompt_ids: list[int], params: dict[str, Any]) -> Request:
        config = self._config
        room = self._context - len(prompt_ids)
        if room < 1:
            raise ValueError(f"A prompt of {len(prompt_ids)} tokens leaves no room in a context of {self._context}.")
        budget = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        max_tokens = params.pop("max_tokens", params.pop("max_new_tokens", budget))
        own_stops = () if params.pop("ignore_eos", config.ignore_eos) else self._stop_ids
        seed, episode = params.pop("seed", None), params.pop("episode", None)
        seed = self._seed_for(prompt_ids, episode) if seed is None else seed
        params.pop("detokenize", None)
        chosen, start = params.pop("prompt_logprob_token_ids", None), params.pop("prompt_logprob_start", 0)
        if chosen is not None and len(chosen) != len(prompt_ids) - 1 - start:
            raise ValueError(f"{len(chosen)} rows of ids do not fit {len(prompt_ids)} tokens, scored from {start} on.")
        return Request(
            prompt_ids=prompt_ids,
            max_tokens=max(1, min(max_tokens, room)),
            stop_ids=frozenset([*own_stops, *params.pop("stop_token_ids", ())]),
            generator=torch.Generator(self._device).manual_seed(seed),
            prompt_topk=params.pop("prompt_logprobs", None),
            chosen_ids=chosen,
            # A parameter that is not honoured raises here.
            sampling=Sampling(logprobs_mode=config.logprobs_mode or "raw_logprobs", **params),
        )

    def _seed_for(self, prompt_ids: list[int], episode: tuple[int, ...] | None) -> int:
        """Never depends on the batch. With `episode`, nor on the server or on which of a prompt's answers is first."""
        source = (episode,) if episode else (self._replica_rank, self._version)
        key = hashlib.sha256(repr((self._config.seed, *source, prompt_ids)).encode()).digest()
        self._times_seen[key] += 1
        return int.from_bytes(key[:7], "big") + self._times_seen[key]

    def _add_images(self, request: Request, images: list[Any], processor_kwargs: dict[str, Any]) -> None:
        processor = self._processor
        request.image_inputs = dict(processor.image_processor(images=images, return_tensors="pt", **processor_kwargs))
        ids = torch.tensor([request.prompt_ids])
        positions, _ = processor.get_rope_index(
            input_ids=ids,
            mm_token_type_ids=(ids == processor.image_token_id).long(),
            image_grid_thw=request.image_inputs["image_grid_thw"],
        )
        request.image_positions = positions[:, 0]

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()

        def on_finish(request: Request) -> None:
            loop.call_soon_threadsafe(self._release, request)

        while self._waiting and not self._is_paused:
            await self._gather()
            batch = self._next_batch()
            try:
                await self._on_the_model(self._decode, self._model, batch, on_finish, lambda: self._is_paused)
            except Exception as error:
                for request in batch:
                    if request in self._waiting:
                        self._waiting.pop(request).set_exception(error)
        for request in list(self._waiting):
            self._release(request)

    async def _gather(self) -> None:
        """Until no more requests come. One that just misses a batch would take as long again."""
        seen = 0
        while seen < len(self._waiting) < self._config.max_num_seqs:
            seen = len(self._waiting)
            await asyncio.sleep(_GATHER_SECONDS)

    def _next_batch(self) -> list[Request]:
        batch = list(self._waiting)[: self._config.max_num_seqs]
        if any(request.scores_prompt for request in batch):
            batch = batch[: math.ceil(SCORED_PER_BATCH / max(len(request.prompt_ids) for request in batch))]
        fitting = bisect_right(range(1, len(batch) + 1), self._room, key=lambda rows: self._bytes_of(batch[:rows]))
        return batch[: max(1, fitting)]

    def _bytes_of(self, batch: list[Request]) -> float:
        """If every answer reaches its limit."""
        prompt = max(len(request.prompt_ids) for request in batch)
        total = prompt + max(request.max_tokens for request in batch)
        scores = any(request.scores_prompt for request in batch)
        is_eager = self._model.config._attn_implementation == "eager"
        size = self._model.dtype.itemsize
        return batch_on_transformers(self._shape, size, len(batch), prompt, total, scores, is_eager)

    def _release(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.pop(request).set_result(None)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Returns what each request has so far. New ones wait for `resume_generation`, or are turned away."""
        self._is_paused, self._reject_while_paused = True, reject_request
        self._tell_the_waiting()
        await self._drained()

    async def resume_generation(self) -> None:
        self._is_paused = False
        self._tell_the_waiting()

    def _tell_the_waiting(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    async def _drained(self) -> None:
        if self._worker:
            await self._worker

    async def sleep(self) -> None:
        """Finishes what it has begun. The weights go to the host, since a trainer with LoRA sends them only once."""
        if frees_memory(self._config):
            self._is_asleep = True
            await self._drained()
            await self._on_the_model(self._weights.move_to, _HOST)
        await self._on_the_model(accelerator.give_back_unused_memory, self._device)

    async def wake_up(self, tags: Sequence[str] = ("weights", "kv_cache")) -> None:
        """verl wakes the weights, sends new ones, and then wakes the cache. Requests wait for the last."""
        await self._on_the_model(self._weights.move_to, self._device)
        if "kv_cache" in tags:
            self._is_asleep = False
            self._tell_the_waiting()

    async def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        await self._on_the_model(self._weights.load, weights)

    async def load_adapter(self, weights: dict[str, torch.Tensor], scale: float) -> None:
        await self._on_the_model(self._weights.load_adapter, weights, scale)

    async def set_version(self, global_steps: int | None) -> None:
        self._version = global_steps
        self._times_seen.clear()

    async def ready(self) -> None:
        """Returns once the model is loaded."""
