"""verl 0.9.1 fills a batch up with rows of 128 tokens, though a micro-batch need only hold the longest real row."""

from verl.trainer.ppo import padding_utils

from verl_opd.integration.repairs.faults import found

_LENGTH = "SYNTHETIC_PADDING_SEQ_LEN"  # older trees have none, and rows of two tokens


def shorten_padding_rows(longest_row: int) -> None:
    if found("padding rows longer than any real one", getattr(padding_utils, _LENGTH, 0) > longest_row):
        setattr(padding_utils, _LENGTH, longest_row)
