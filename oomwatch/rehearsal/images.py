"""The sides of the square images to try on a server. Its processor decides what each one takes."""

import math

from oomwatch.memory.activations import PIXELS_IN_A_TOKEN

# Qwen3-VL's largest image, and ViT's usual input. Processors resize what is outside their own range.
_LARGEST_SIDE, _SMALLEST_SIDE = 4096, 224
# For the chat template around an image.
_TEMPLATE_TOKENS = 64
# As RGB, less than half of VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES.
_MOST_PIXELS = 10**8


def first_side(tokens: int) -> int:
    """Return a side at which most models take no more tokens."""
    side = math.isqrt(max(tokens - _TEMPLATE_TOKENS, 0)) * math.isqrt(PIXELS_IN_A_TOKEN)
    return max(_SMALLEST_SIDE, min(side, _LARGEST_SIDE))


def smaller_side(side: int) -> int:
    """Return the side with half the pixels, or 0 if that is too small to try."""
    half = math.isqrt(side * side // 2)
    return half if half >= _SMALLEST_SIDE else 0


def larger_side(side: int, taken: int, tokens: int) -> int:
    """Return the side that takes `tokens`, if tokens grow with pixels and `side` took `taken`."""
    return min(int(side * math.sqrt(tokens / taken)), _LARGEST_SIDE)


def side_of_many(count: int) -> int:
    """Return the largest side at which so many fit in one request."""
    return math.isqrt(_MOST_PIXELS // count)
