import shlex

import pytest

from oomwatch.engine.redaction import memory_env, redact, redact_argv

SECRETS = [
    "vllm serve m --api-key SECRET --port 1",
    "vllm serve m --api_key=SECRET",
    "vllm serve m --api-key first SECRET -tp 2",
    "vllm serve m --api-key \\\n  'a SECRET'",
    "vllm serve m --hf-token SECRET",
    "vllm serve m --additional-config.a.redis_pass SECRET --additional-config.auth=SECRET",
    "['vllm', 'serve', '--api-key', 'SECRET', '--port', '1']",
    "HF_TOKEN=SECRET vllm serve m",
    "docker run -e HUGGING_FACE_HUB_TOKEN=SECRET -e aws_secret_access_key=SECRET -e LICENCE_KEY=SECRET image",
    "Namespace(api_key='SECRET', port=1)",
    "non-default args: {'api_key': ['first', 'SECRET'], 'hf_token': 'SECRET'}",
    "non-default args: {'api_key': ['first', 'SECRET",
    '{"log": "{\\"api_key\\": \\"SECRET\\"}"}',
    "VLLM_API_KEY:   SECRET",
    "Authorization: Bearer SECRET",
    "headers={'authorization': 'Basic SECRET'}",
    "curl -H 'X-Api-Key: SECRET'",
    "401 for hf_SECRETabcdefghijklmnopqrs",
    "wrong key sk-SECRETabcdefgh",
    "cannot reach https://me:SECRET@host/model",
    "cannot reach redis://:a@SECRET@host:6379",
    "GET https://host/file?X-Amz-Signature=SECRET&sig=SECRET&token=SECRET",
    "Received request cmpl-1: prompt: 'my SECRET', params: SamplingParams(n=1), lora_request: None.",
    'Received request cmpl-1: prompt: "it\'s a \\"SECRET\\"", sampling_params: SamplingParams(n=1)',
    "Received request cmpl-1: prompt: 'cut off SECRET",
    "Received request cmpl-1: prompt: 'wrapped\nover a SECRET line', params: SamplingParams(n=1)",
    "the end of a SECRET prompt', params: SamplingParams(n=1), prompt_token_ids: None",
    "Request cmpl-1 details: prompt: 'SECRET', prompt_token_ids: [31337, 2], prompt_embeds shape: None.",
    "prompt token ids: [1, 31337",
    "NewRequestData(req_id=a,prompt='SECRET',prompt_token_ids=[31337],new_token_ids=[[1], [31337]])",
    "SequenceData(prompt_token_ids=array('l', [1, 31337]), output_token_ids=(31337, 2))",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 31337], lora_request: None",
    "31337, 2], lora_request: None",
    "Generated response cmpl-1: output: 'SECRET', output_token_ids: [31337], finish_reason: stop",
    "Prompt: 'SECRET', Generated text: 'SECRET'",
    "body: {'messages': [{'role': 'user', 'content': [{'type': 'text', 'text': 'SECRET'}]}]}",
    '{"prompt": ["one", "SECRET"]}',
    "[type=string_type, input_value='SECRET', input_type=str]",
    "image_url: data:image/png;base64,SECRETAAAAAAAAAAAAAAAAAAAAAAAAA",
    "vllm serve m --api-k SECRET",
    "REDIS_PASS=SECRET API_KEY_PROD=SECRET OTEL_EXPORTER_OTLP_HEADERS=team=SECRET vllm serve m",
    "curl -u admin:SECRET host",
    "docker login -u me -p SECRET",
    "Incorrect API key provided: SECRET",
    "cannot reach redis://:a/SECRET@host",
    "args: {'api_key': ('one', 'SECRET'), 'hf_token': b'SECRET'}",
    "[(b'x-api-key', b'SECRET')]",
    "{'name': 'HF_TOKEN', 'value': 'SECRET'}",
    "ValueError: Failed to apply a processor on data={'text': ['a SECRET <image>'], 'images': []}",
    "RuntimeError: no placeholder was found. Prompt text: a SECRET",
    "system_prompt='SECRET', body=b'SECRET', texts=('SECRET',)",
    "{'arguments': '{\"city\": \"SECRET\"}', 'reasoning': 'SECRET'}",
]
FIGURES = [
    "vllm serve m --max-num-batched-tokens 2048 --tokenizer org/t --long-prefill-token-threshold 64",
    "Namespace(api_key=None, hf_token=None, tokenizer_mode='auto', max_tokens=9)",
    "KV bytes per token: 131072, eos_token='</s>'",
    "NewRequestData(prompt_token_ids_len=900,prompt_logprobs=5), total_num_scheduled_tokens=256",
    "Avg prompt throughput: 10.0 tokens/s",
    "vllm serve m --api-key $VLLM_API_KEY",
    "Tried to allocate 2.00 GiB. See https://example.org/docs#environment-variables",
    "RuntimeError: shape '[2, 4096, 128]' is invalid for input of size 9",
    "vllm serve org/sk-model-large-v2",
    "MAX_TOKENS=512 vllm serve m --limit-mm-per-prompt='{\"image\": 2}'",
    "args: {'limit_mm_per_prompt': {'image': 2}, 'context': 'long'}",
    "docker run -u 1000:1000 -p 8000:8000 image",
    "GET http://host:8000/models/a@main",
    "vllm: error: unrecognized arguments: --fast",
]


@pytest.mark.parametrize("text", SECRETS)
def test_secrets_go_also_from_a_line_cut_anywhere_after_them(text):
    for end in range(max(text.find("SECRET"), text.find("31337")) + 5, len(text) + 1):
        safe = redact(text[:end])
        short_of_a_shape = end < len(text) and any(mark in text for mark in ("hf_S", "sk-", "@", "end of a", "], lora"))
        assert short_of_a_shape or ("SECRE" not in safe and "31337" not in safe), safe
    assert redact(safe) == safe


@pytest.mark.parametrize("text", FIGURES)
def test_the_rest_stays(text):
    assert redact(text) == text


def test_arguments():
    argv = [
        "HF_TOKEN=a b",
        "vllm",
        "serve",
        "s3://me:pw@store/m",
        "--api-key",
        "-x9y8z7",
        "two",
        "-tp",
        "2",
        "--hf_token=c",
    ]
    assert redact_argv(argv) == [
        *[
            "HF_TOKEN=REDACTED",
            "vllm",
            "serve",
            "s3://REDACTED@store/m",
            "--api-key",
            "REDACTED",
            "REDACTED",
            "-tp",
            "2",
        ],
        "--hf_token=REDACTED",
    ]


def test_a_script_can_still_be_split():
    script = redact_argv(["sh", "-c", "exec vllm serve m --api-key 'a b' --port 1 | tee log"])[2]
    assert shlex.split(script) == [
        "exec",
        "vllm",
        "serve",
        "m",
        "--api-key",
        "REDACTED",
        "--port",
        "1",
        "|",
        "tee",
        "log",
    ]


def test_only_variables_that_bear_on_memory():
    kept = {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        "VLLM_CPU_KVCACHE_SPACE": "4",
    }
    assert memory_env({**kept, "VLLM_API_KEY": "a", "VLLM_WORKSPACE_TOKEN": "b", "HOME": "/home/me"}) == kept


@pytest.mark.parametrize(
    "key",
    [
        "pass",
        "redis_pass",
        "dbPass",
        "pwd",
        "pw",
        "password_hash",
        "client_secret_v2",
        "auth",
        "key",
        "sas",
        "passcode",
        "psk",
        "access_token_v2",
        "token_value",
    ],
)
@pytest.mark.parametrize("pair", ['"{}": "s3cr3t"', "'{}': 's3cr3t'", '\\"{}\\":\\"s3cr3t\\"', '"{}": 533333'])
def test_a_password_like_key_in_a_json_value_is_redacted(key, pair):
    value = '{"extra": {' + pair.format(key) + ', "port": 7}}'
    for safe in (redact(value), redact_argv(["--kv-transfer-config", value])[1]):
        assert "s3cr3t" not in safe and "533333" not in safe
        assert safe.endswith('"port": 7}}')


def test_settings_that_only_look_like_secrets_stay():
    value = '{"pass_config": {"a": 1}, "post_grad_custom_post_pass": "x", "bypass": "y", "max_tokens": 5, "monkey": 1}'
    assert redact(value) == value
