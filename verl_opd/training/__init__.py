"""The state of a run and the order of its events. Nothing here imports verl, Ray or TransferQueue."""
