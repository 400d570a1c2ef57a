"""How far rows may be padded, which the batches keep to and the estimate counts."""

MOST_PADDED = 1.25  # positions for each token of a group of rows
SPARE_NUMBERS = 2**18  # 1 MiB more of a tensor, since a further group costs more than that much padding
