"""The process that runs verl's training loop.

Why each wrap has no public seam:

- `trainer`: verl's private steps demand a teacher pool and old log-probs, send weights after every step, and cannot
  leave the loop early.
- `building`: verl loads a reference only for a KL term, and an objective may read it without one.
- `dispatching`: verl takes every row for a rollout, and gives all the same length.
- `queue_order`: verl mixes batches that were sent at the same step, and so moves given answers across the switch.
- `repeatable`: verl lists rows as they ended, and tells a server nothing of the episode that asks.
- `storage`: verl trusts its tracker and the stored place in the data, deletes old weights before the new ones are
  proven, and calls back before validation.
"""
