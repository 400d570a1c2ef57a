"""The agent workers and the inference servers.

Why each wrap has no public seam:

- `agent_worker`: verl scores only an episode's last output, swallows failures, and samples every row.
- `episode_teachers`: verl finds the positions of images in a private method, for the student's processor alone.
- `prompting`, `prompt_filter`: verl shows no row's tools, cannot continue a turn, and takes a prompt that fails to
  render for a long one.
- `reward_worker`, `reward_actor`: verl shows a reward neither the prompt nor special tokens, and never restarts one.
- `scoring`: verl reports a score for rows that nothing has scored, and computes its metrics in a private method.
"""
