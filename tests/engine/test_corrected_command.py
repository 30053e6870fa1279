"""A corrected command hands the program the same words as the user's own, but for the fix."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.advice.plans import with_command
from oomwatch.engine.corrected_command import corrected_command
from oomwatch.engine.shell import expansions, quote, split_commands
from oomwatch.records.incident import Change, Fix
from oomwatch.report.safe import printable_command
from tests.support import logs

EAGER = Change("--enforce-eager", False, True, "set")
PRINT_WORDS = """vllm() { printf '%s\\0' "$A" "$@"; }; docker() { vllm "$@"; }; export -f vllm; """
ENV = {"HOME": "/home/me", "M": "org/m", "PATH": "/usr/bin:/bin", "HF_TOKEN": "a token", "my_key": "k"}


def launch_of(text):
    return logs.read(f"{text}\n{logs.refusal(9)}")[0][0].launch


def words(command, **env):
    done = subprocess.run(["bash", "-c", PRINT_WORDS + command], env=ENV | env, capture_output=True, text=True)
    return done.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "typed",
    [
        "vllm serve ~/models/m --download-dir=$HOME/x",
        'vllm serve "$M" --port ${PORT:-8000} --api-key $my_key --hf-token "$HF_TOKEN"',
        'vllm serve $M -tp $(expr $(echo 1) + 1) --served-model-name "$(basename "$M")" `echo b`',
        'vllm serve m --api-key "$(cat /dev/null)" --chat-template \'$M\' --tokenizer "\\$M"',
        'vllm serve m --hf-overrides "{\\"a\\": \\"$M\\"}"',
        'A="x $M" vllm serve m',
        "vllm serve m --hf-overrides '{\n\"a\": 1\n}' \\\n  --port 1",
        'vllm serve m --hf-overrides \'{"image_token": "<i>", "classifier_from_token": ["no", "yes"]}\'',
        "docker container run vllm/vllm-openai --model m",
        "docker exec -it box vllm serve m",
        "B=1 \\\nA=~/a \\\n  vllm serve m \\\n  --port 1",
        'docker run -v ~/.cache:/c -v "$(pwd)":/w --env "HF_TOKEN=$HF_TOKEN" vllm/vllm-openai --model "$M"',
        "vllm serve m --cudagraph-capture-sizes 1 2 -cc '{\"sizes\": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]}'",
    ],
)
def test_a_pasted_command_expands_as_it_did(typed):
    assert len(words(typed)) > 2
    assert words(corrected_command(launch_of(f"me@box:~$ {typed}"), [EAGER])) == [*words(typed), "--enforce-eager"]


@pytest.mark.parametrize(
    ("typed", "corrected"),
    [
        ("nohup vllm serve m > ~/v.log 2>&1 &", "nohup vllm serve m --enforce-eager > ~/v.log 2>&1 &"),
        ("vllm serve m 2>&1 | tee -a log", "vllm serve m --enforce-eager 2>&1 | tee -a log"),
        ("uv run --with vllm vllm serve m", "uv run --with vllm vllm serve m --enforce-eager"),
        ("vllm serve m \\\n  > v.log 2>&1 &", "vllm serve m --enforce-eager > v.log 2>&1 &"),
        (
            'vllm serve m </dev/null > "$H/$(date +%F)" &',
            'vllm serve m --enforce-eager </dev/null > "$H/$(date +%F)" &',
        ),
        ("A=1 timeout 60 ${V}/bin/vllm serve m", "A=1 timeout 60 ${V}/bin/vllm serve m --enforce-eager"),
        ("apptainer exec --nv v.sif vllm serve m", "apptainer exec --nv v.sif vllm serve m --enforce-eager"),
        ("docker run img sh -c '\nvllm serve m\n'", "docker run img sh -c '\nvllm serve m --enforce-eager\n'"),
        ("vllm serve m --hf-overrides '{", None),
        ("vllm serve m ...", None),
        ("oomwatch run -- vllm serve m", "oomwatch run -- vllm serve m --enforce-eager"),
        ("vllm serve m  # key: hunter2", "vllm serve m --enforce-eager"),
        (
            'docker run img bash -c "vllm serve $M --port \\$P"',
            'docker run img bash -c "vllm serve $M --port \\$P --enforce-eager"',
        ),
    ],
)
def test_what_surrounds_the_program_stays(typed, corrected):
    assert corrected_command(launch_of(f"$ {typed}"), [EAGER]) == corrected


def test_a_command_shown_on_one_line_runs_as_it_was():
    command = """vllm serve "it's \\"$M\\"\n" 'a "\nb'"""
    assert words(printable_command(command)) == words(command) == ["", "serve", 'it\'s "org/m"\n', 'a "\nb']
    assert printable_command(command).isprintable()


def test_a_loggers_words_are_never_expanded():
    launch = launch_of("INFO 01-02 03:04:05 [run.py:1] Running: vllm serve $(id)")
    assert words(corrected_command(launch, [EAGER])) == ["", "serve", "$(id)", "--enforce-eager"]


def test_a_manifests_variables_become_the_shells():
    launch = launch_of('args: ["--model", "$(M)", "-tp", "2", "--api-key", "$HF_TOKEN"]')
    assert words(corrected_command(launch, [EAGER]))[1:-1] == ["serve", "org/m", "-tp", "2", "--api-key", "a token"]


@pytest.mark.parametrize(
    ("typed", "variables"),
    [
        ("vllm serve m --api-key s1 s2", {"VLLM_API_KEY": "s1", "VLLM_API_KEY_2": "s2"}),
        ("vllm serve m --api_key='s 1' --hf-token s2", {"VLLM_API_KEY": "s 1", "HF_TOKEN": "s2"}),
        ("vllm serve m --api-key $(echo s1)", {"VLLM_API_KEY": "s1"}),
        ("docker run -e HF_TOKEN=s1 vllm/vllm-openai m", {"HF_TOKEN": "s1"}),
        ('vllm serve m --kv-transfer-config \'{"redis_pass": "s1", "a": "$M"}\'', {"REDIS_PASS": "s1"}),
        ("vllm serve m --additional-config.a.redis_pass s1 -cc.auth=s2", {"REDIS_PASS": "s1", "AUTH": "s2"}),
        ('vllm serve m --additional-config \'{"api_keys": ["s1"]}\'', {"API_KEYS": "s1"}),
        ("vllm serve https://me:s1@host/m", {"CREDENTIALS": "me:s1"}),
        ("docker run img bash -c 'vllm serve m --api-key s1'", {"VLLM_API_KEY": "s1"}),
    ],
)
def test_a_secret_becomes_a_variable_that_must_be_set(typed, variables):
    launch = launch_of(f"$ {typed}")
    fix = with_command(Fix([EAGER], "why", "cost"), launch)
    assert not any(secret in f"{launch} {fix}" for secret in variables.values())
    assert all(name in fix.cost for name in variables)
    assert " ".join(words(fix.command, **variables)) == " ".join([*words(typed), "--enforce-eager"])
    assert words(fix.command, HF_TOKEN="") == []


def test_flags_that_the_log_shows_and_the_paste_lacks_are_kept():
    arguments = "{'model_tag': 'm', 'api_server_count': 1, 'port': 1, 'api_key': ['s1'], 'max_model_len': 8192}"
    launch = launch_of(f"$ vllm serve m --max-model-len 8K\nINFO 01-02 03:04:05 [a.py:1] non-default args: {arguments}")
    expected = 'vllm serve m --max-model-len 8K --port 1 --api-key "${VLLM_API_KEY:?}" --enforce-eager'
    assert corrected_command(launch, [EAGER]) == expected


@pytest.mark.parametrize(
    ("argument", "flag"),
    [
        (
            f"'kv_transfer_config': KVTransferConfig(kv_connector='C', engine_id='{'a' * 36}', kv_rank=None, kv_port=1)",
            """--kv-transfer-config '{"kv_connector": "C", "kv_port": 1}'""",
        ),
        ("'served_model_name': ['a', 'b']", "--served-model-name a b"),
        ("'served_model_name': ['a b']", None),
    ],
)
def test_a_logged_value_is_typed_again_or_there_is_no_command(argument, flag):
    launch = launch_of(f"INFO 01-02 03:04:05 [utils.py:1] non-default args: {{'model_tag': 'm', {argument}}}")
    assert corrected_command(launch, [EAGER]) == (flag and f"vllm serve m {flag} --enforce-eager")


def test_a_logged_secret_becomes_a_variable_too():
    launch = launch_of("INFO 01-02 03:04:05 [utils.py:1] non-default args: {'model_tag': 'm', 'api_key': ['s1']}")
    assert corrected_command(launch, [EAGER]) == 'vllm serve m --api-key "${VLLM_API_KEY:?}" --enforce-eager'


# The defaults are those in `vllm/engine/arg_utils.py` of each release.
@pytest.mark.parametrize(
    ("version", "kept"),
    [
        ("0.6.2", "--generation-config auto --guided-decoding-backend xgrammar --use-v2-block-manager"),
        ("0.6.3", "--generation-config auto --guided-decoding-backend xgrammar --multi-step-stream-outputs=False"),
        ("0.7.3", "--block-size 16 --generation-config auto --multi-step-stream-outputs=False"),
        ("0.8.3", "--block-size 16 --seed 0 --multi-step-stream-outputs=False"),
    ],
)
def test_a_rebuilt_command_keeps_what_is_no_default_in_its_release(version, kept):
    arguments = (
        "model='m', tensor_parallel_size=1, block_size=16, seed=0, generation_config='auto', dtype='auto',"
        " guided_decoding_backend='xgrammar', use_v2_block_manager=True, multi_step_stream_outputs=False"
    )
    prefix = "INFO 01-02 03:04:05 api_server.py:1]"
    launch = launch_of(f"{prefix} vLLM API server version {version}\n{prefix} args: Namespace({arguments})")
    assert corrected_command(launch, [EAGER]) == f"vllm serve m {kept} --enforce-eager"


@pytest.mark.parametrize(
    "sign",
    [
        'llm = LLM(model="m", max_model_len=9)',
        "llm = LLM(model='m')\nINFO 01-02 03:04:05 [utils.py:1] non-default args: {'model': 'm', 'seed': 1}",
        "INFO 01-02 03:04:05 [utils.py:1] non-default args: {'disable_log_stats': True, 'model': 'm'}",
    ],
)
def test_a_script_gets_keyword_arguments(sign):
    changes = [
        EAGER,
        Change("--kv-cache-dtype", "auto", "fp8", "set"),
        Change("--max-model-len", 9, "auto", "down"),
        Change("--limit-mm-per-prompt", None, "image=1", "set"),
        Change("--cuda-graph-sizes", None, 8, "down"),
        Change("--gpu-memory-utilization", 0.9, None, "unset"),
        Change("env:A", None, "b", "set"),
    ]
    assert corrected_command(launch_of(sign), changes) == (
        "LLM(..., enforce_eager=True, kv_cache_dtype='fp8', max_model_len=-1, limit_mm_per_prompt={'image': 1},"
        " cuda_graph_sizes=[8])  # without gpu_memory_utilization; with A=b in the environment"
    )


@given(st.text("a$ '\"\\`(){}=\n~", max_size=12))
def test_quoted_text_reads_back_and_only_the_live_variable_expands(text):
    typed = quote("${M}" + text, {"${M}"})
    assert [word.text for word in split_commands(typed)[0]] == ["${M}" + text]
    assert expansions(typed) == {"${M}"}
