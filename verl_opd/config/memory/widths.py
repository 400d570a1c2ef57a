"""Over how many GPUs one server must spread a model that has them to itself."""

from verl_opd.config.memory.serving import on_each_card
from verl_opd.config.memory.shapes import Shape


def tensor_parallel_size(shape: Shape, size: int, tokens: int, room: float, per_node: int, nodes: int) -> int:
    """The smallest that leaves the cache half of the `room` on a card, since the cache sets the speed.

    A server spans nodes only if one node cannot hold the weights and a sequence of that many `tokens`.
    """

    def fits(width: int, with_speed: bool) -> bool:
        weights, sequence = on_each_card(shape, size, width, tokens)
        return weights + max(sequence, with_speed * weights) <= room

    # vLLM pads a vocabulary to a multiple of 64, so only a power of two is sure to divide it.
    powers = [1 << exponent for exponent in range(7)]
    widths = [w for w in powers if shape.heads % w == 0 and (shape.key_heads % w == 0 or w % shape.key_heads == 0)]
    within = [width for width in widths if width <= per_node]
    across = [width for width in widths if per_node < width <= per_node * nodes and width % per_node == 0]
    enough = [width for width in within if fits(width, True)]
    enough += [width for width in (within[-1], *across) if fits(width, False)]
    return enough[0] if enough else (within + across)[-1]
