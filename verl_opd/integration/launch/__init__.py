"""The process that the user starts, before and around Ray.

Why each wrap has no public seam:

- `hooks`: `validate_config` is the last call before Ray whose errors end the run, and Hydra's callbacks only warn.
  Scripts may call `run_ppo` without it. Registering our trainers at import would cost every process seconds.
- `own_ray`: Ray takes over SIGTERM, and its processes would die of a signal to the launch's group.
- `loopback`: `ray.init` turns a loopback address into the network's.
- `start`: if a script has started Ray, verl ignores the config's `runtime_env`, which turns our hooks on.
- `cluster` and `waiting` read Ray's own tables, since its public state API needs the dashboard.
- `hydra_plugins/verl_opd_presets`: `ppo_trainer.yaml` has no slot for `algorithm=`, `hardware=` or `recipe=`.
"""
