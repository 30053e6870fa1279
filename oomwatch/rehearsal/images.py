"""The sides of the square images to try on a server. Its processor decides what each one takes."""

import math

from oomwatch.memory.activations import PIXELS_IN_A_TOKEN

# Qwen3-VL's largest image, and ViT's usual input. Processors resize what is outside their own range.
_LARGEST_SIDE, _SMALLEST_SIDE = 4096, 224
# For the chat template around an image.
_TEMPLATE_TOKENS = 64
# Qwen3-VL's. A processor rounds each side to the nearest patch, which may be too much.
_LARGEST_PATCH = 32
# As RGB, less than half of VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES.
_MOST_PIXELS = 10**8


def first_sides(tokens: int) -> list[int]:
    """Return a side at which most models take no more tokens, and then those with half the pixels."""
    side = math.isqrt(max(tokens - _TEMPLATE_TOKENS, 0)) * math.isqrt(PIXELS_IN_A_TOKEN)
    sides = [max(_SMALLEST_SIDE, min(side, _LARGEST_SIDE))]
    while (half := math.isqrt(sides[-1] ** 2 // 2)) >= _SMALLEST_SIDE:
        sides.append(half)
    return sides


def larger_sides(side: int, taken: int, tokens: int) -> list[int]:
    """Return the side that takes `tokens` if `side` took `taken`, and then one that is a patch smaller."""
    exact = int(side * math.sqrt(tokens / taken))
    sides = dict.fromkeys(min(each, _LARGEST_SIDE) for each in (exact, exact - _LARGEST_PATCH))
    return [each for each in sides if each > side]


def side_of_many(count: int) -> int:
    """Return the largest side at which so many fit in one request."""
    return math.isqrt(_MOST_PIXELS // count)
