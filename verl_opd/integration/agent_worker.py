"""The name under which configs, stored ones too, hold the agent loop manager."""

from verl_opd.integration.rollout.agent_worker import AgentManager

__all__ = ["AgentManager"]
