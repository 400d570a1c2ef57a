"""Makes the replies of verl's inference servers keep the sampled token's log-prob, and vLLM's travel as arrays.

verl drops that token whenever a top k is asked for, and offers no option. Asking again would cost a second forward
pass. As in verl's own fields, row i scores token i + 1, and the last row is a dummy.
"""

import functools
from types import ModuleType
from typing import Any

import numpy as np

SAMPLED_LOG_PROBS = "prompt_token_logprobs"
CHOSEN_LOG_PROBS = "prompt_token_id_logprobs"  # vLLM's name, of which verl knows nothing


def keep_sampled_tokens_vllm(utils: ModuleType) -> None:
    extract = utils.extract_prompt_logprobs

    @functools.wraps(extract)
    def extract_as_arrays(output: Any, num_prompt_logprobs: int | None, result_dict: dict[str, Any]) -> None:
        if (chosen := getattr(output, CHOSEN_LOG_PROBS, None)) is not None:
            result_dict[CHOSEN_LOG_PROBS] = chosen
        flat = output.prompt_logprobs
        if not (num_prompt_logprobs and hasattr(flat, "start_indices")):  # only our requests set `flat_logprobs`
            return extract(output, num_prompt_logprobs, result_dict)
        # Each position but the first has the actual token, and then the top k.
        ids, log_probs = (
            np.pad(np.array(values, dtype).reshape(len(flat) - 1, 1 + num_prompt_logprobs), ((0, 1), (0, 0)))
            for values, dtype in ((flat.token_ids, np.int32), (flat.logprobs, np.float32))
        )
        result_dict["prompt_ids"], result_dict["prompt_logprobs"] = ids[:, 1:].copy(), log_probs[:, 1:].copy()
        result_dict[SAMPLED_LOG_PROBS] = log_probs[:, 0].copy()

    utils.extract_prompt_logprobs = extract_as_arrays  # type: ignore[attr-defined]


def keep_sampled_tokens_sglang(server: ModuleType) -> None:
    extract = server._extract_prompt_logprobs_sglang

    @functools.wraps(extract)
    def extract_with_sampled(meta_info: dict[str, Any], result_dict: dict[str, list], **sizes: int) -> None:
        extract(meta_info=meta_info, result_dict=result_dict, **sizes)
        result_dict[SAMPLED_LOG_PROBS] = [entry[0] for entry in meta_info["input_token_logprobs"][1:]] + [0.0]

    server._extract_prompt_logprobs_sglang = extract_with_sampled  # type: ignore[attr-defined]
