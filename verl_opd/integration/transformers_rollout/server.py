"""The Ray actor that plays the part of verl's vLLM server, on a transformers model."""

import asyncio
import hashlib
import math
import sys
import warnings
from collections import Counter
from typing import Any

import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fsdp_utils import normalize_peft_param_name
from verl.workers.rollout.replica import TokenOutput

from verl_opd.config.model_files import stop_ids_of
from verl_opd.integration.transformers_rollout.decoding import Request, decode, decode_without_cache, decodes_exactly
from verl_opd.integration.transformers_rollout.sampling import Sampling
from verl_opd.models.inspection import require_sound_files
from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of, build_skeleton
from verl_opd.models.trial import try_model

_GATHER_SECONDS = 0.05  # requests that arrive this close together share a batch
_SCORED_TOKENS_PER_BATCH = 4096  # scoring a prompt builds its logits


class TransformersServer:
    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        self._config = config
        self._replica_rank = replica_rank
        model_config = omega_conf_to_dataclass(model_config)
        self._processor = model_config.processor
        self._model = load_model(model_config, getattr(torch, config.dtype))
        self._decode = decode if decodes_exactly(self._model) else decode_without_cache
        self._stop_ids = stop_ids_of(model_config.tokenizer, model_config.generation_config)
        text_config = model_config.hf_config.get_text_config()
        self._context = config.max_model_len or getattr(text_config, "max_position_embeddings", sys.maxsize)
        self._lora_bases: dict[str, torch.Tensor] = {}
        self._version: int | None = None
        self._times_seen: Counter[bytes] = Counter()
        self._waiting: dict[Request, asyncio.Future[None]] = {}
        self._worker: asyncio.Task[None] | None = None
        self._open = asyncio.Event()
        self._open.set()
        self._reject_while_paused = False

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
        while not self._open.is_set():
            if self._reject_while_paused:
                return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": self._version})
            await self._open.wait()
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
        seed = params.pop("seed", None)
        params.pop("detokenize", None)
        return Request(
            prompt_ids=prompt_ids,
            max_tokens=max(1, min(max_tokens, room)),
            stop_ids=frozenset([*own_stops, *params.pop("stop_token_ids", ())]),
            generator=torch.Generator().manual_seed(self._seed_for(prompt_ids) if seed is None else seed),
            prompt_topk=params.pop("prompt_logprobs", None),
            # A parameter that is not honoured raises here.
            sampling=Sampling(logprobs_mode=config.logprobs_mode or "raw_logprobs", **params),
        )

    def _seed_for(self, prompt_ids: list[int]) -> int:
        """Depends on neither the order of arrival nor the batch, so a run repeats itself."""
        key = hashlib.sha256(repr((self._config.seed, self._replica_rank, self._version, prompt_ids)).encode()).digest()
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
        while self._waiting and self._open.is_set():
            await asyncio.sleep(_GATHER_SECONDS)
            batch = self._next_batch()
            try:
                await asyncio.to_thread(
                    self._decode,
                    self._model,
                    batch,
                    on_finish=lambda request: loop.call_soon_threadsafe(self._release, request),
                    should_abort=lambda: not self._open.is_set(),
                )
            except Exception as error:
                for request in batch:
                    if request in self._waiting:
                        self._waiting.pop(request).set_exception(error)
        for request in list(self._waiting):
            self._release(request)

    def _next_batch(self) -> list[Request]:
        batch = list(self._waiting)[: self._config.max_num_seqs]
        if any(request.prompt_topk is not None for request in batch):
            return batch[: math.ceil(_SCORED_TOKENS_PER_BATCH / max(len(request.prompt_ids) for request in batch))]
        return batch

    def _release(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.pop(request).set_result(None)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Returns what each request has so far. New ones wait for `resume_generation`, or are turned away."""
        self._open.clear()
        self._reject_while_paused = reject_request
        if self._worker:
            await self._worker

    async def resume_generation(self) -> None:
        self._open.set()

    async def load_weights(self, weights: dict[str, Any]) -> None:
        """Each is a tensor or an array."""
        own = self._model.state_dict()
        own |= _single_experts(own)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            for name, weight in normalize_peft_param_name(weights).items():
                own[name].copy_(torch.as_tensor(weight))

    async def load_adapter(self, weights: dict[str, torch.Tensor], scale: float) -> None:
        """Merges a LoRA adapter into the base weights, replacing the one before it."""
        own = self._model.state_dict()
        for name, down in weights.items():
            if ".lora_A." in name:
                target = name.removeprefix("base_model.model.").split(".lora_A.")[0] + ".weight"
                if target not in self._lora_bases:
                    self._lora_bases[target] = own[target].clone()
                own[target].copy_(self._lora_bases[target] + scale * weights[name.replace("lora_A", "lora_B")] @ down)

    async def set_version(self, global_steps: int | None) -> None:
        self._version = global_steps
        self._times_seen.clear()

    async def ready(self) -> None:
        """Returns once the model is loaded."""


def load_model(model_config: Any, dtype: torch.dtype) -> Any:
    hf_config, trust_remote_code = model_config.hf_config, model_config.trust_remote_code
    require_sound_files(model_config, f"The model {model_config.path}", None)
    attention = try_model(build_skeleton(hf_config, trust_remote_code), "sdpa", longest=0).attention
    dequantize_on_load(hf_config)
    model = auto_class_of(hf_config).from_pretrained(
        model_config.local_path,
        config=hf_config,
        dtype=dtype,
        attn_implementation=attention,
        trust_remote_code=trust_remote_code,
    )
    return model.eval().requires_grad_(False)


def _single_experts(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """verl sends experts one by one, and transformers stacks them. These are views into the stacks."""
    views: dict[str, torch.Tensor] = {}
    for name, stack in weights.items():
        experts, _, matrix = name.rpartition(".")
        if experts.endswith(".experts") and matrix in ("gate_up_proj", "down_proj"):
            parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else ("down_proj",)
            for part, halves in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
                views |= {f"{experts}.{index}.{part}.weight": view for index, view in enumerate(halves)}
    return views
