"""Everything that touches verl, Ray, TransferQueue or Hydra."""

# Unpickling can import one of these modules before verl. verl's entry point would then meet it half built.
import verl  # noqa: F401
