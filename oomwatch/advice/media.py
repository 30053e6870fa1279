"""Giving the multimodal encoder fewer or smaller items."""

import json
import re

from oomwatch.engine.flags import effective_mapping
from oomwatch.engine.version import parse_version
from oomwatch.memory.failure_context import FailureContext
from oomwatch.records.incident import Change, Fix

_MEDIA_LIMIT = "--limit-mm-per-prompt"
_PROCESSOR = "--mm-processor-kwargs"
# Qwen's vision models take pictures of 12 megapixels and more by default. This is 1,280 patches of 28 x 28.
_TAKES_MAX_PIXELS = re.compile(r"qwen[\w.]*?[-_]?vl", re.IGNORECASE)
_MODEST_PIXELS = 1_003_520
_NAMES_PICTURES = re.compile(r"vl(?![a-z])|(?<![a-z])(?:vision|ocr)|llava|pixtral|minicpm-[vo]\b|vlforconditional")


def takes_pictures(ctx: FailureContext) -> bool:
    """By its config, or else by its flags or its name. That is enough to offer a fix, never to name a cause."""
    if ctx.switch("--language-model-only"):
        return False
    if ctx.case.shape:
        return ctx.case.shape.encoder is not None
    name = (ctx.launch.model or "").rstrip("/").rpartition("/")[2][-200:]
    named = _NAMES_PICTURES.search(f"{name} {ctx.launch.architecture or ''}".lower())
    return bool(named or _media_limits(ctx).get("image") or ctx.failure.figures.multimodal_tokens)


def fewer_media(ctx: FailureContext) -> Fix | None:
    if not ctx.may_have_flag(_MEDIA_LIMIT):
        return None
    text = ctx.text(_MEDIA_LIMIT)
    limits = _media_limits(ctx)
    why = "the encoder's peak grows with the images, audio clips and video frames of a prompt"
    if limits and max(limits.values()) <= 1 and not limits.get("video"):
        return None
    new = {kind: 0 if kind == "video" else min(count, max(1, count // 4)) for kind, count in limits.items()}
    new = new or ({"audio": 1} if _is_audio(ctx) else {"image": 1, "video": 0})
    if set(new) == {"video"}:
        return None
    version = parse_version(ctx.launch.version)
    # JSON replaced "image=1,video=0" in 0.8.5.
    pairs = (version is not None and version < (0, 8, 5)) or (text is not None and "=" in text)
    value = ",".join(f"{kind}={count}" for kind, count in new.items()) if pairs else json.dumps(new)
    allowed = ", ".join(f"{count} {kind}" if count else f"no {kind}" for kind, count in new.items())
    return Fix([Change(_MEDIA_LIMIT, text, value, "down" if limits else "set")], why, f"a prompt may hold {allowed}")


def smaller_media(ctx: FailureContext) -> Fix | None:
    if _is_audio(ctx) or not ctx.may_have_flag(_PROCESSOR):
        return None
    why, text = "the encoder's peak grows with the pixels and frames of an item", ctx.text(_PROCESSOR)
    options = effective_mapping(ctx.launch, _PROCESSOR)
    present = options.get("max_pixels")
    names = [ctx.launch.model or "", ctx.launch.architecture or "", *(frame.file for frame in ctx.failure.frames)]
    if not isinstance(present, int) and not any(_TAKES_MAX_PIXELS.search(name[-200:]) for name in names):
        why += "; the option's name (max_pixels, max_dynamic_patch, num_crops) is on the model's card"
        return Fix([Change(_PROCESSOR, text, None, "set")], why, "less detail")
    pixels = min(present // 2, _MODEST_PIXELS) if isinstance(present, int) else _MODEST_PIXELS
    value = json.dumps(options | {"max_pixels": pixels}, default=str)
    return Fix([Change(_PROCESSOR, text, value, "set")], why, f"pictures are scaled down to {pixels:,} pixels")


def _is_audio(ctx: FailureContext) -> bool:
    return any("audio" in frame.function for frame in ctx.failure.frames)


def _media_limits(ctx: FailureContext) -> dict[str, int]:
    pairs = (pair.partition("=") for pair in (ctx.text(_MEDIA_LIMIT) or "").split(","))
    given = effective_mapping(ctx.launch, _MEDIA_LIMIT) or {
        kind.strip(): int(count) for kind, _, count in pairs if count.isdecimal() and len(count) < 9
    }
    counts = {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in given.items()}
    return {str(kind): count for kind, count in counts.items() if isinstance(count, int)}
