"""vLLM's inference routes: what a request to each holds, and what its answer says."""

import base64
import json
from collections.abc import Mapping
from typing import Any

MODELS, METRICS = "/v1/models", "/metrics"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
OTHER_GENERATING = ("/v1/responses", "/v1/messages", "/v1/audio/transcriptions", "/invocations")
PAUSE, RESUME = "/pause", "/resume"
# A pooling model serves some of these, by its task.
POOLING = ("/v1/embeddings", "/classify", "/pooling")
# vLLM's id of a request holds this header's value.
ID_HEADER = "X-Request-Id"
# A quarter of VLLM_MAX_COMPLETION_PROMPTS, and a body far below VLLM_HTTP_MAX_REQUEST_BODY_SIZE.
MOST_PROMPTS_IN_A_REQUEST, MOST_TOKENS_IN_A_REQUEST = 256, 2**18

Options = Mapping[str, float]
# Each option makes the sampler keep other tensors of sequences x vocabulary: see vllm/v1/sample/sampler.py.
COSTLIEST_SAMPLING: Options = {
    "temperature": 1.0,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.1,
    "top_p": 0.9,
}


def prompts_body(route: str, model: str, prompts: list[list[int]], answer_tokens: int, options: Options) -> bytes:
    """Return a request for prompts of token ids. Each gets an answer of exactly that length."""
    if route in POOLING:
        return _encoded(model=model, input=prompts)
    return _encoded(model=model, prompt=prompts, max_tokens=answer_tokens, ignore_eos=True, **options)


def images_body(model: str, pngs: list[bytes], answer_tokens: int, options: Options) -> bytes:
    urls = [f"data:image/png;base64,{base64.b64encode(png).decode()}" for png in pngs]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return _encoded(model=model, messages=[{"role": "user", "content": parts}], max_tokens=answer_tokens, **options)


def served_model(answer: bytes) -> tuple[str | None, int | None]:
    """Return the base model's name and its context, from the list of models."""
    name, length = _field(answer, "data", 0, "id"), _field(answer, "data", 0, "max_model_len")
    return name if isinstance(name, str) else None, length if isinstance(length, int) and length > 0 else None


def prompt_tokens(answer: bytes) -> int | None:
    tokens = _field(answer, "usage", "prompt_tokens")
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def error_message(answer: bytes) -> str | None:
    """Return the text of an error, in any release's form. Some releases send one with status 200."""
    found = (_field(answer, *path) for path in (("error", "message"), ("error",), ("message",), ("detail",)))
    return next((text for text in found if isinstance(text, str)), None)


def _encoded(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _field(answer: bytes, *path: str | int) -> Any:
    try:
        value = json.loads(answer)
        for key in path:
            value = value[key]
    except (ValueError, LookupError, TypeError):
        return None
    return value
