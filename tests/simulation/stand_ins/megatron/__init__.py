"""verl's Megatron engine without CUDA, TransformerEngine, Apex or ModelOpt."""
