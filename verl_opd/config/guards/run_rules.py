"""Refuses backends and addresses that would fail once the cluster is up."""

import importlib.util

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, ROLLOUT, Findings, Refusal
from verl_opd.config.lookups import AGENT_MANAGER, attention_of, is_megatron, is_on_cpu
from verl_opd.config.passes import sequence_parallel_size
from verl_opd.services.access import names_this_machine

_LOGGER_PACKAGES = ("wandb", "mlflow", "swanlab", "tensorboard", "clearml", "trackio")


def verl_is_supported(config: DictConfig, facts: Facts) -> Findings:
    if not config.trainer.get("use_v1", True):  # a later main has only that trainer
        yield Refusal(
            "trainer.use_v1=false selects verl's deprecated trainer, which has no plugin. Set trainer.use_v1=true."
        )
    if config.actor_rollout_ref.rollout.agent.agent_loop_manager_class != AGENT_MANAGER:
        yield Refusal(
            f"{ROLLOUT}.agent.agent_loop_manager_class replaces the manager that routes prompts to teachers. "
            f"Remove it, and add your loop with {ROLLOUT}.agent.agent_loop_config_path."
        )


def backends_exist(config: DictConfig, facts: Facts) -> Findings:
    # The guards may have given a model another attention than the config's.
    models = [files.summary for files in (facts.student, *facts.teacher_files.values()) if files]
    attentions = {
        attention_of(config.actor_rollout_ref.model),
        *(model.attention for model in models if model.attention),
    }
    unpatched = sorted(attention for attention in attentions if not attention.startswith("flash_attention"))
    if sequence_parallel_size(config) > 1 and unpatched:
        yield Refusal(
            f"{ACTOR}.ulysses_sequence_parallel_size>1 is silently wrong with attn_implementation={unpatched[0]}, "
            f"which verl does not patch. Set {ACTOR}.ulysses_sequence_parallel_size=1, or use flash_attention_2."
        )


def loggers_exist(config: DictConfig, facts: Facts) -> Findings:
    chosen, known = config.trainer.logger or [], facts.inspector.loggers()
    for name in [chosen] if isinstance(chosen, str) else chosen:
        if name not in known:
            yield Refusal(f"trainer.logger has {name}, which verl does not know. Choose from {', '.join(known)}.")
        elif name in _LOGGER_PACKAGES and not importlib.util.find_spec(name):
            yield facts.refusal_at_launch(
                f"trainer.logger has {name}, which is not installed here. Run pip install {name}, or remove it."
            )


def cpu_is_one_fsdp2_host(config: DictConfig, facts: Facts) -> Findings:
    if not is_on_cpu(config):
        return
    if config.actor_rollout_ref.actor.strategy != "fsdp2":
        yield Refusal(f"hardware=cpu runs FSDP2 only. Set model_engine=dp and {ACTOR}.strategy=fsdp2.")
    if config.trainer.nnodes > 1:
        yield Refusal(
            "hardware=cpu runs on one machine. Set trainer.nnodes=1; trainer.n_gpus_per_node is the number of ranks."
        )


def cpu_has_no_other_models(config: DictConfig, facts: Facts) -> Findings:
    has_critic = config.algorithm.adv_estimator == "gae" or config.critic.enable
    if is_on_cpu(config) and (has_critic or config.reward.reward_model.enable):
        yield Refusal(
            "hardware=cpu has no critic or reward model. Set algorithm.adv_estimator=grpo and "
            "reward.reward_model.enable=false."
        )


def every_node_reaches_the_servers(config: DictConfig, facts: Facts) -> Findings:
    """verl spreads its agent workers, which call teachers and environments, over all nodes."""
    pools = {"trainer": config.trainer, ROLLOUT: config.actor_rollout_ref.rollout, "distillation": config.distillation}
    spread = next((f"{name}.nnodes={pool.nnodes}" for name, pool in pools.items() if pool.nnodes > 1), None)
    if not spread:
        return
    if config.openenv.app:
        yield Refusal(
            f"openenv.app is served on this machine's loopback, which other nodes of {spread} cannot reach. "
            "Start the server yourself, and set openenv.app=null and openenv.url to its address."
        )
    urls = {teacher.setting("url"): teacher.url for teacher in facts.teachers} | {"openenv.url": config.openenv.url}
    for key, url in urls.items():
        if url and names_this_machine(url):
            yield Refusal(
                f"{key}={url} means another machine on each node of {spread}. "
                f"Set {key} to a host name or address that all nodes reach."
            )


def head_outputs_are_computed(config: DictConfig, facts: Facts) -> Findings:
    actor = config.actor_rollout_ref.actor
    if actor.calculate_sum_pi_squared:
        yield Refusal(f"{ACTOR}.calculate_sum_pi_squared=true is not computed under a preset. Set it to false.")
    if is_megatron(config):
        for key in ("pad_to_length", "dynamic_context_parallel"):
            if actor.megatron[key]:
                yield Refusal(
                    f"{ACTOR}.megatron.{key}=true moves tokens away from their teacher scores. "
                    f"Set {ACTOR}.megatron.{key}=false."
                )


RULES = (
    verl_is_supported,
    backends_exist,
    loggers_exist,
    cpu_is_one_fsdp2_host,
    cpu_has_no_other_models,
    every_node_reaches_the_servers,
    head_outputs_are_computed,
)
