"""What it takes to start a user's command as a private server, and which commands can't be started so."""

from collections.abc import Iterator, Mapping
from typing import Any

from oomwatch.engine.flag_table import LIFETIMES
from oomwatch.engine.flags import effective_bool, effective_int
from oomwatch.records.launch import Launch

HEALTH_ROUTE = "/health"
# They decide who can reach the server, and where its output goes. None of them moves the GPU's memory.
FRONT_DOOR = {"--host", "--port", "--uds", "--grpc-port", "--api-key", "--middleware", "--root-path"}
FRONT_DOOR |= {flag for flag in LIFETIMES if "-ssl-" in flag}
FRONT_DOOR |= {"--otlp-traces-endpoint", "--collect-detailed-traces", "--kv-events-config", "--disable-log-stats"}
FRONT_DOOR |= {"--log-level", "--logging-config", "--log-config-file"}
# They describe a checkpoint's files, or the machine's own devices.
REAL_HARDWARE = {"--load-format", "--model-loader-extra-config", "--device-ids"}
REAL_HARDWARE |= {flag for flag in LIFETIMES if flag.startswith("--numa-bind")}
DUMMY_WEIGHTS = ("--load-format", "dummy")

# With the last, its metrics would mix with those of another server.
_OUTPUT_VARIABLES = (
    "VLLM_LOGGING_LEVEL",
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_CONFIGURE_LOGGING",
    "PROMETHEUS_MULTIPROC_DIR",
)
_WITHOUT_OWN_HTTP = ("--headless", "--grpc")
_BALANCED_OUTSIDE = (
    "--data-parallel-rank",
    "--data-parallel-external-lb",
    "--data-parallel-hybrid-lb",
    "--data-parallel-multi-port-external-lb",
)
_CONNECTORS = ("--kv-transfer-config", "--ec-transfer-config", "--weight-transfer-config")
# vLLM overrides --load-format for these, and reads the real checkpoint.
_OWN_LOADERS = ("bitsandbytes", "gguf")


def address_flags(port: int) -> list[str]:
    return ["--host", "127.0.0.1", "--port", str(port)]


def private_environment(environment: Mapping[str, str], api_key: str) -> dict[str, str]:
    """Return it for a server that stays on loopback, and prints its usual log."""
    own = {"VLLM_API_KEY": api_key, "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    return {name: value for name, value in environment.items() if name not in _OUTPUT_VARIABLES} | own


def compile_cache_variables(folder: str) -> dict[str, str]:
    return {"VLLM_CACHE_ROOT": f"{folder}/vllm", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}


def obstacles(launch: Launch) -> Iterator[str]:
    """Yield why this command is not one server on this machine, with the flags that it seems to have."""
    flags = launch.flags
    yield from (f"with {flag}, vLLM serves no HTTP" for flag in _WITHOUT_OWN_HTTP if effective_bool(launch, flag))
    if effective_int(launch, "--api-server-count") == 0 or any(".grpc_server" in word for word in launch.argv or []):
        yield "it starts no HTTP server"
    if "--config" in flags:
        # The rehearsal passes on a copy, which vLLM would read: see its utils/argparse_utils.py.
        if (launch.argv or []).count("--config") != 1:
            yield "vLLM reads a config only from one `--config FILE`, and ignores `--config=FILE` without a word"
        elif not flags["--config"].endswith((".yaml", ".yml")):
            yield "vLLM refuses a config whose name doesn't end in .yaml or .yml"
    spread = [flag for flag in _BALANCED_OUTSIDE if flags.get(flag, "false") != "false"]
    spread += ["--nnodes"] * ((effective_int(launch, "--nnodes") or 1) > 1)
    if effective_int(launch, "--data-parallel-size-local") not in (None, effective_int(launch, "--data-parallel-size")):
        spread.append("--data-parallel-size-local")
    yield from (f"with {flag}, this is only a part of a larger server" for flag in spread)
    for flag in ("--distributed-executor-backend", "--data-parallel-backend"):
        if flags.get(flag) == "ray":
            yield f"with {flag} ray, the workers may run on other machines; on one machine, leave that flag out"


def unsimulated(launch: Launch, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the features that the simulated GPU can't run. `config` is the model's config.json."""
    quantization = config.get("quantization_config")
    formats = [launch.flags.get("--quantization"), launch.flags.get("--load-format")]
    formats += [quantization.get("quant_method")] if isinstance(quantization, dict) else []
    formats += ["gguf"] * ("gguf" in (launch.model or "").rpartition("/")[2].lower())
    yield from (f"{name} weights" for name in _OWN_LOADERS if name in formats)
    yield from (flag for flag in _CONNECTORS if flag in launch.flags)
    yield from (f"cudaMallocAsync in {name}" for name, value in launch.env.items() if "cudaMallocAsync" in value)
