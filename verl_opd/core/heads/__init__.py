"""A model's output layer, from hidden states or from logits, behind one protocol."""
