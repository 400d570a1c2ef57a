"""The processes that hold the student.

Why each wrap has no public seam:

- `actor`: verl's worker has no slot for a teacher.
- `dedicated`: verl keeps every forward-only FSDP model on the host, whatever its settings.
- `updates`: there is no hook between the backward pass and the step, and Megatron applies a NaN gradient.
- `head_access`: verl's hook gets logits that are already built, and on FSDP the head's weight is whole only inside its
  own forward.
"""
