"""What can be learnt of a model, and of an adapter on it, without reading their weights."""
