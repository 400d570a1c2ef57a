"""Importance weights and mismatch masks compare two whole distributions, so the sampler must report its whole one."""

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ROLLOUT, Caution, Findings, Refusal, Rewrite
from verl_opd.config.lookups import OPENENV_LOOP, SINGLE_TURN, TEMPERED_LOG_PROBS, TOOL_LOOP, TRANSFORMERS_ROLLOUT
from verl_opd.config.passes import corrects_rollouts, tail_reads_sampler
from verl_opd.config.wording import shown

_MODE = f"{ROLLOUT}.logprobs_mode"
_CORRECTION = "algorithm.rollout_correction"
# These pass the rollout's prompt and sampling settings on as they are.
KNOWN_LOOPS = (SINGLE_TURN, TOOL_LOOP, OPENENV_LOOP)


def sampler_reports_the_policy(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    mode, is_untempered = rollout.logprobs_mode, rollout.temperature in (0, 1)
    is_corrected = corrects_rollouts(config) or config.algorithm.rollout_correction.bypass_mode
    is_corrected = is_corrected or tail_reads_sampler(config, facts.objective, facts.has_dropout)
    if mode == TEMPERED_LOG_PROBS and rollout.name != TRANSFORMERS_ROLLOUT:
        yield Refusal(
            f"{_MODE}={mode} exists only with {ROLLOUT}.name={TRANSFORMERS_ROLLOUT}. Set it to processed_logprobs."
        )
    # SGLang ignores the mode, and reports log-probs after the temperature and before any cut.
    if rollout.name == "sglang" or not rollout.calculate_log_probs:
        return
    if mode != "processed_logprobs":
        if is_corrected and not reports_what_it_samples(rollout):
            yield Refusal(
                f"The rollout correction needs the log-probs that were sampled from, and {_MODE}={shown(mode)} gives "
                f"others. Set {_MODE}=processed_logprobs."
            )
        return
    cuts = cuts_of(rollout)
    if not (cuts or rollout.agent.agent_loop_config_path):  # a user's loop may ask for any cut, such as min_p
        return
    whole = TEMPERED_LOG_PROBS if rollout.name == TRANSFORMERS_ROLLOUT else "raw_logprobs"
    if rollout.name == TRANSFORMERS_ROLLOUT or (rollout.name == "vllm" and is_untempered):
        yield Rewrite(_MODE, whole, "the trainer's log-probs are from before top_p, top_k and min_p")
        return
    cause = f"At {ROLLOUT}.temperature={rollout.temperature}, {rollout.name} gives no log-probs from before"
    if cuts and is_corrected:
        uncut = " and ".join(f"{ROLLOUT}.{key}={off}" for key, off in cuts.items())
        yield Refusal(
            f"{cause} {' and '.join(cuts)}, so importance weights and mismatch masks would be wrong. Set {uncut}, or "
            f"{ROLLOUT}.temperature=1, or turn off {_CORRECTION} and algorithm.seq_logprob_error_threshold."
        )
    elif cuts:
        yield Caution(f"{cause} {' and '.join(cuts)}, so the metrics of the sampler's mismatch include that cut.")
    elif is_corrected:
        yield Caution(f"{cause} a cut. Your agent loop must not set top_p, top_k or min_p.")


def reports_what_it_samples(rollout: DictConfig) -> bool:
    """Whether its log-probs are those after the temperature."""
    mode = rollout.logprobs_mode
    if rollout.name == "sglang" or mode in ("processed_logprobs", TEMPERED_LOG_PROBS):
        return True
    return mode in (None, "raw_logprobs") and rollout.temperature in (0, 1)


def cuts_of(rollout: DictConfig) -> dict[str, int]:
    """The keys that cut the distribution, with the values that turn them off."""
    if rollout.temperature == 0:
        return {}
    return ({"top_p": 1} if rollout.top_p < 1 else {}) | ({"top_k": -1} if (rollout.top_k or 0) > 0 else {})


def custom_loop(config: DictConfig, facts: Facts, files: str = "data.train_files") -> str | None:
    """The setting that brings in a user's agent loop."""
    agent, key = config.actor_rollout_ref.rollout.agent, f"{ROLLOUT}.agent"
    if agent.agent_loop_config_path:
        return f"{key}.agent_loop_config_path"
    if agent.default_agent_loop not in KNOWN_LOOPS:
        return f"{key}.default_agent_loop={agent.default_agent_loop}"
    table = facts.tables.get(files)
    named = table["agent_name"] if table is not None and "agent_name" in table.column_names else ()
    return next((f"agent_name={name} in the data" for name in named if name and name not in KNOWN_LOOPS), None)


def has_custom_loop(config: DictConfig, facts: Facts) -> bool:
    """In training or in validation. Nothing bounds what it asks of the engine."""
    return any(custom_loop(config, facts, files) for files in ("data.train_files", "data.val_files"))
