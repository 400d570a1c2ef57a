"""What one long answer among short ones costs, beside as many rows and tokens at even lengths.

    python -m benchmarks.ragged

Memory is the peak of the tensors that the work allocates, above its inputs. Time is the least CPU time of some more
runs, on one thread. The last rows are verl's own code on the driver, as its trainer calls it, which pads.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.metric_utils import compute_data_metrics
from verl.utils.debug.metrics import calculate_debug_metrics

from tests.support import uneven

Work = Callable[[], object]
BATCH, MICRO_BATCH = [200] * 1280 + [20_000], [200] * 40 + [20_000]


def token_loss(lengths: list[int], with_head: bool = True) -> Work:
    return uneven.loss_in_worker(lengths, uneven.TOKEN_LOSS, with_head=with_head)


def verls_step_metrics(lengths: list[int]) -> Work:
    rows = uneven.rollouts(lengths)[0].select("prompts", "responses", "response_mask", "rm_scores")
    rows["advantages"] = rows["returns"] = rows["rm_scores"]

    def work() -> object:
        data = rows.to_padded_tensor()
        data["token_level_scores"] = data["token_level_rewards"] = data["rm_scores"]
        data["prompt_length"], data["response_length"] = torch.ones(len(lengths)), torch.tensor(lengths).float()
        batch = DataProto(batch=data).select_idxs(torch.ones(len(lengths), dtype=torch.bool).numpy())
        return compute_data_metrics(batch, use_critic=False)

    return work


def verls_old_log_prob_metrics(lengths: list[int]) -> Work:
    rows = uneven.rollouts(lengths)[0].select("responses", "response_mask", "rollout_log_probs", "old_log_probs")
    rows["entropy"] = rows["old_log_probs"]

    def work() -> object:
        data = DataProto(batch=rows.to_padded_tensor())
        return agg_loss(data.batch["entropy"], data.batch["response_mask"], "token-mean"), calculate_debug_metrics(data)

    return work


CASES: dict[str, tuple[Callable[[list[int]], Work], list[int]]] = {
    "Driver: metrics and samples": (uneven.metrics_on_driver, BATCH),
    "Driver: advantages and importance weights": (uneven.advantages_on_driver, BATCH),
    "Driver: a function of the whole batch, 512 answers": (uneven.batch_function_on_driver, [200] * 511 + [20_000]),
    "Driver: the same, all of 20,000 tokens": (uneven.batch_function_on_driver, [20_000] * 512),
    "Worker: head and reverse KL": (uneven.loss_in_worker, MICRO_BATCH),
    "Worker: the same with a token loss": (token_loss, MICRO_BATCH),
    "Worker: both losses without the head": (partial(token_loss, with_head=False), MICRO_BATCH),
    "verl: a step's metrics": (verls_step_metrics, BATCH),
    "verl: metrics of the old-log-prob pass": (verls_old_log_prob_metrics, BATCH),
}


def seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measured(work: Work, runs: int) -> str:
    peak = uneven.peak_bytes(work)
    return f"{peak / 2**20:,.0f} MiB, {min(map(seconds, [work] * runs)):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Work | Even lengths | One long answer |\n|---|---|---|")
    for name, (prepare, lengths) in CASES.items():
        if arguments.only in name:
            cells = map(partial(measured, runs=arguments.runs), map(prepare, (uneven.evened(lengths), lengths)))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
