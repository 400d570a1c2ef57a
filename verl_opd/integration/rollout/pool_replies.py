"""Keeps the sampled token's log-prob in the replies of verl's inference servers.

verl drops it whenever a top k is asked for, and offers no option. Asking again would cost a second forward pass.
"""

import functools
from types import ModuleType
from typing import Any

SAMPLED_LOG_PROBS = "prompt_token_logprobs"  # like verl's other fields: entry i scores token i + 1


def keep_sampled_tokens_vllm(utils: ModuleType) -> None:
    extract = utils.extract_prompt_logprobs

    @functools.wraps(extract)
    def extract_with_sampled(output: Any, num_prompt_logprobs: int | None, result_dict: dict[str, list]) -> None:
        if not num_prompt_logprobs:
            return extract(output, num_prompt_logprobs, result_dict)
        # The actual token comes first, as an extra item if it is outside the top k.
        entries = [list(entry.items()) for entry in output.prompt_logprobs[1:]]
        tops = [entry[-num_prompt_logprobs:] for entry in entries]
        result_dict["prompt_ids"] = [[token for token, _ in top] for top in tops] + [[0] * num_prompt_logprobs]
        result_dict["prompt_logprobs"] = [[item.logprob for _, item in top] for top in tops]
        result_dict["prompt_logprobs"].append([0.0] * num_prompt_logprobs)
        result_dict[SAMPLED_LOG_PROBS] = [entry[0][1].logprob for entry in entries] + [0.0]

    utils.extract_prompt_logprobs = extract_with_sampled  # type: ignore[attr-defined]


def keep_sampled_tokens_sglang(server: ModuleType) -> None:
    extract = server._extract_prompt_logprobs_sglang

    @functools.wraps(extract)
    def extract_with_sampled(meta_info: dict[str, Any], result_dict: dict[str, list], **sizes: int) -> None:
        extract(meta_info=meta_info, result_dict=result_dict, **sizes)
        result_dict[SAMPLED_LOG_PROBS] = [entry[0] for entry in meta_info["input_token_logprobs"][1:]] + [0.0]

    server._extract_prompt_logprobs_sglang = extract_with_sampled  # type: ignore[attr-defined]
