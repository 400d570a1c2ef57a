"""The devices and CPUs that a launch reserves in Ray, and whether a cluster's nodes can hold them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from omegaconf import DictConfig

from verl_opd.config.lookups import has_colocated_reward_model
from verl_opd.config.teachers import replica_width
from verl_opd.config.wording import counted

# Ray places the trainer, the servers and the agent workers only on a node that has a CPU free, though they take none.
SPARE_CPUS = 1


@dataclass(frozen=True)
class Node:
    devices: int
    cpus: int


@dataclass(frozen=True)
class Pool:
    """Devices in groups, each of which must lie on one node."""

    whose: str
    section: str  # has its `nnodes` and `n_gpus_per_node`
    nnodes: int
    per_node: int
    group_size: int

    @property
    def devices(self) -> int:
        return self.nnodes * self.per_node

    def __str__(self) -> str:
        keys = f"{self.section}.nnodes={self.nnodes} and {self.section}.n_gpus_per_node={self.per_node}"
        return f"{self.devices} for {self.whose} ({keys})"


@dataclass(frozen=True)
class Demand:
    pools: tuple[Pool, ...]
    cpus_per_device: int = 1
    reward_cpus: int = 0

    @property
    def devices(self) -> int:
        return sum(pool.devices for pool in self.pools)

    @property
    def cpus(self) -> int:
        """On a single node."""
        return self.devices * self.cpus_per_device + SPARE_CPUS + self.reward_cpus

    def shortage(self, nodes: Sequence[Node], device: str = "GPU") -> str | None:
        """Why these nodes can never hold it, and the remedy."""
        has = f"The Ray cluster has {describe_nodes(nodes, device)}."
        if not self._fits([node.devices for node in nodes]):
            needs = f"This launch needs {counted(self.devices, device)}: {', and '.join(map(str, self.pools))}."
            is_scattered = sum(node.devices for node in nodes) >= self.devices
            together = " Each n_gpus_per_node must lie on one node." if is_scattered else ""
            return f"{needs}{together} {has} {self._remedy(nodes)}"
        usable = [min(node.devices, max(0, node.cpus - SPARE_CPUS) // self.cpus_per_device) for node in nodes]
        if not self._fits(usable) or sum(node.cpus for node in nodes) < self.cpus:
            needs = (
                f"This launch needs at least {self.cpus} CPUs for its {counted(self.devices, device)}: "
                f"{self.cpus_per_device} beside each {device}, and {SPARE_CPUS} more on each of their nodes."
            )
            if self.reward_cpus:
                needs += f" reward.reward_manager.name=remote takes {self.reward_cpus}, reward.num_workers squared."
            return f"{needs} {has} Ray only counts them, so start each node with more: ray start --num-cpus={self.cpus}"
        return None

    def _fits(self, room: list[int]) -> bool:
        """Exact if the groups' sizes divide each other. Otherwise it errs only towards yes."""
        return all(
            sum(each // size for each in room)
            >= sum(pool.devices // pool.group_size * (pool.group_size // size) for pool in self.pools)
            for size in {1, *(pool.group_size for pool in self.pools)}
        )

    def _remedy(self, nodes: Sequence[Node]) -> str:
        sizes = [node.devices for node in nodes]
        if not any(sizes):
            return "Check CUDA_VISIBLE_DEVICES and nvidia-smi on its nodes, or add hardware=cpu."
        if len(self.pools) > 1:
            return "Lower those keys, or add nodes."
        (pool,) = self.pools
        per_node = min(pool.per_node, max(sizes))
        nnodes = min(pool.nnodes, sum(size // per_node for size in sizes))
        return f"Add nodes, or set {pool.section}.nnodes={nnodes} {pool.section}.n_gpus_per_node={per_node}"


def describe_nodes(nodes: Sequence[Node], device: str) -> str:
    return ", and ".join(
        f"{counted(count, 'node')} with {counted(node.devices, device)} and {counted(node.cpus, 'CPU')}"
        for node, count in Counter(nodes).most_common()
    )


def cpus_per_device(config: DictConfig) -> int:
    """One for each process that Ray places on the device."""
    return 2 if has_colocated_reward_model(config) else 1


def demand_of_training(config: DictConfig) -> Demand:
    """Of a config that the guards have settled."""
    pools = [_pool("the student", "trainer", config.trainer)]
    if config.distillation.enabled and config.distillation.nnodes:
        pools.append(_pool("the teachers", "distillation", config.distillation))
    if (reward_model := config.reward.reward_model).enable and reward_model.enable_resource_pool:
        pools.append(_pool("the reward model", "reward.reward_model", reward_model))
    if config.trainer.v1.trainer_mode == "separate_async":
        rollout = config.actor_rollout_ref.rollout
        pools.append(_pool("the rollouts", "actor_rollout_ref.rollout", rollout, replica_width(rollout)))
    return Demand(tuple(pools), cpus_per_device(config), _reward_cpus(config))


def demand_of_engines(config: DictConfig, whose: str) -> Demand:
    """Of one model with no trainer, whose devices are in the rollout's section. They are the trainer's or a pool's."""
    rollout = config.actor_rollout_ref.rollout
    rollouts, pools, trainers = (
        (max(1, section.nnodes), section.n_gpus_per_node) for section in (rollout, config.distillation, config.trainer)
    )
    pool = _pool(whose, "distillation" if rollouts == pools != trainers else "trainer", rollout, replica_width(rollout))
    return Demand((pool,), reward_cpus=_reward_cpus(config))


def _pool(whose: str, name: str, section: DictConfig, server_width: int | None = None) -> Pool:
    """Servers on devices of their own are placed one by one."""
    per_node = section.n_gpus_per_node
    return Pool(whose, name, section.nnodes, per_node, max(1, min(per_node, server_width or per_node)))


def _reward_cpus(config: DictConfig) -> int:
    manager = config.reward.reward_manager
    return int(config.reward.num_workers**2) if (manager.source, manager.name) == ("register", "remote") else 0
