"""Which flags `vllm serve` takes, and in which releases. `python -m benchmarks.flag_table` updates it."""

import re

from oomwatch.engine.version import NEWEST, Version, parse_version

_RELEASES = """
0.4.2 0.5.4 0.6.3 0.6.5 0.7.3 0.8.0 0.8.5 0.9.0 0.9.1 0.9.2 0.10.0 0.10.1 0.10.2 0.11.0 0.11.1 0.12.0 0.13.0 0.14.0
0.16.0 0.17.0 0.18.0 0.19.0 0.20.0 0.21.0 0.22.0 0.23.0 0.24.0 0.25.0 0.26.0 0.27.0 0.28.0 0.29.0 0.30.0 0.31.0 0.32.0
0.33.0 0.34.0 0.35.0
"""

# The first and last release with the flags that follow. "!" marks a switch, "+" several values, "/" a short name.
_FLAGS = """
0.4.2.. allow-credentials! allowed-headers allowed-methods allowed-origins api-key+ block-size chat-template
    code-revision disable-custom-all-reduce! disable-log-stats! download-dir dtype enable-chunked-prefill! enable-lora!
    enable-prefix-caching! enforce-eager! fully-sharded-loras! gpu-memory-utilization help!/-h host kv-cache-dtype
    load-format lora-dtype lora-modules+ max-cpu-loras max-log-len max-logprobs max-lora-rank max-loras max-model-len
    max-num-batched-tokens max-num-seqs max-parallel-loading-workers middleware model model-loader-extra-config
    num-gpu-blocks-override pipeline-parallel-size/-pp port quantization/-q ray-workers-use-nsight! response-role
    revision root-path seed served-model-name+ skip-tokenizer-init! ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-keyfile
    tensor-parallel-size/-tp tokenizer tokenizer-mode tokenizer-revision trust-remote-code! uvicorn-log-level
0.4.2..0.17.0 swap-space
0.4.2..0.16.0 disable-log-requests!
0.4.2..0.11.1 lora-extra-vocab-size num-lookahead-slots
0.4.2..0.10.2 guided-decoding-backend max-seq-len-to-capture scheduler-delay-factor
0.4.2..0.9.2 device tokenizer-pool-extra-config tokenizer-pool-size tokenizer-pool-type use-v2-block-manager!
0.4.2..0.8.0 ngram-prompt-lookup-max ngram-prompt-lookup-min num-speculative-tokens speculative-max-model-len
    speculative-model
0.4.2..0.6.5 quantization-param-path worker-use-ray!
0.4.2..0.6.3 max-context-len-to-capture
0.4.2..0.5.4 engine-use-ray!
0.4.2..0.4.2 image-feature-size image-input-shape image-input-type image-token-id
0.5.4.. cpu-offload-gb disable-sliding-window! distributed-executor-backend ignore-patterns+ otlp-traces-endpoint
    return-tokens-as-token-ids!
0.5.4..0.18.0 disable-frontend-multiprocessing!
0.5.4..0.11.0 rope-scaling rope-theta
0.5.4..0.10.2 preemption-mode
0.5.4..0.10.1 enable-prompt-adapter!
0.5.4..0.9.2 long-lora-scaling-factors+ max-prompt-adapter-token max-prompt-adapters prompt-adapters+
    qlora-adapter-name-or-path
0.5.4..0.8.0 disable-logprobs-during-spec-decoding! spec-decoding-acceptance-method speculative-disable-by-batch-size
    speculative-draft-tensor-parallel-size/-spec-draft-tp typical-acceptance-sampler-posterior-alpha
    typical-acceptance-sampler-posterior-threshold
0.6.3.. collect-detailed-traces+ config config-format disable-fastapi-docs! enable-auto-tool-choice! limit-mm-per-prompt
    mm-processor-kwargs scheduling-policy tool-call-parser tool-parser-plugin
0.6.3..0.10.2 disable-async-output-proc!
0.6.3..0.10.1 override-neuron-config
0.6.3..0.10.0 multi-step-stream-outputs! num-scheduler-steps
0.6.3..0.8.0 speculative-disable-mqa-scorer! speculative-model-quantization
0.6.5.. allowed-local-media-path chat-template-content-format compilation-config/-cc enable-prompt-tokens-details!
    hf-overrides kv-transfer-config worker-cls
0.6.5..0.16.0 logits-processor-pattern
0.6.5..0.12.0 task
0.6.5..0.11.1 override-pooler-config
0.6.5..0.11.0 enable-lora-bias!
0.6.5..0.6.5 mm-cache-preprocessor!
0.7.3.. additional-config enable-request-id-headers! enable-sleep-mode! generation-config long-prefill-token-threshold
    model-impl override-generation-config reasoning-parser scheduler-cls
0.7.3..0.27.0 calculate-kv-scales!
0.7.3..0.26.0 max-long-partial-prefills max-num-partial-prefills
0.7.3..0.12.0 disable-mm-preprocessor-cache!
0.7.3..0.9.2 enable-reasoning!
0.8.0.. enable-expert-parallel!/-ep enable-server-load-tracking! enable-ssl-refresh! hf-config-path
    show-hidden-metrics-for-version use-tqdm-on-load! worker-extension-cls
0.8.5.. data-parallel-size/-dp disable-chunked-mm-input! disable-uvicorn-access-log! hf-token prefix-caching-hash-algo
    speculative-config/-sc
0.8.5..0.34.0 disable-cascade-attn!
0.9.0.. data-parallel-address/-dpa data-parallel-rpc-port/-dpp data-parallel-size-local/-dpl
    data-parallel-start-rank/-dpr enable-prompt-embeds! headless! kv-events-config pt-load-map-location
0.9.0..0.12.0 cuda-graph-sizes+
0.9.0..0.10.2 guided-decoding-disable-additional-properties! guided-decoding-disable-any-whitespace!
    guided-decoding-disable-fallback!
0.9.1.. api-server-count/-asc data-parallel-backend/-dpb disable-hybrid-kv-cache-manager!
0.9.1..0.34.0 log-config-file
0.9.1..0.12.0 enable-multimodal-encoder-data-parallel!
0.9.2.. data-parallel-rank/-dpn enable-eplb! enable-force-include-usage! media-io-kwargs
0.9.2..0.27.0 override-attention-dtype
0.9.2..0.11.1 eplb-log-balancedness! eplb-step-interval eplb-window-size num-redundant-experts
0.9.2..0.9.2 expand-tools-even-if-tool-choice-none!
0.10.0.. async-scheduling! data-parallel-hybrid-lb!/-dph default-mm-loras enable-tokenizer-info-endpoint!
    interleave-mm-strings! logprobs-mode
0.10.1.. convert enable-log-outputs! enable-log-requests! exclude-tools-when-tool-choice-none! kv-sharing-fast-prefill!
    logits-processors+ mamba-cache-dtype mamba-ssm-cache-dtype mm-processor-cache-gb runner skip-mm-profiling!
    tool-server uds
0.10.2.. decode-context-parallel-size/-dcp eplb-config h11-max-header-count h11-max-incomplete-event-size
    io-processor-plugin kv-cache-memory-bytes log-error-stack! mm-encoder-tp-mode safetensors-load-strategy
0.11.0.. allowed-media-domains+ dbo-decode-token-threshold dbo-prefill-token-threshold enable-dbo!
    expert-placement-strategy mm-processor-cache-type mm-shm-cache-max-object-size-mb pooler-config
    structured-outputs-config trust-request-chat-template! video-pruning-rate
0.11.1.. aggregate-engine-logging! all2all-backend cudagraph-capture-sizes+ data-parallel-external-lb!/-dpe
    dcp-kv-cache-interleave-size disable-nccl-for-dp-synchronization! ec-transfer-config enable-mm-embeds!
    kv-offloading-backend kv-offloading-size mamba-block-size master-addr master-port max-cudagraph-capture-size
    mm-encoder-attn-backend nnodes/-n node-rank/-r reasoning-parser-plugin stream-interval tokens-only!
0.12.0.. cp-kv-cache-interleave-size kv-cache-metrics! kv-cache-metrics-sample optimization-level
    prefill-context-parallel-size/-pcp
0.13.0.. attention-backend attention-config/-ac cudagraph-metrics! enable-layerwise-nvtx-tracing! profiler-config
0.14.0.. allow-deprecated-quantization! default-chat-template-kwargs enable-log-deltas!
    enable-logging-iteration-details! enable-mfu-metrics! enable-offline-docs! enable-return-routed-experts!
    enable-tower-connector-lora! ubatch-size
0.16.0.. disable-access-log-for-endpoints enable-flashinfer-autotune! kernel-config mm-encoder-only!
    specialize-active-lora! ssl-ciphers weight-transfer-config
0.16.0..0.34.0 mamba-cache-mode
0.17.0.. cpu-offload-params+ enable-elastic-ep! fail-on-environ-validation! language-model-only! moe-backend
    offload-backend offload-group-size offload-num-in-group offload-params+ offload-prefetch-step performance-mode
0.17.0..0.17.0 use-gpu-for-pooling-score!
0.18.0.. dcp-comm-backend distributed-timeout-seconds enable-ep-weight-filter! gdn-prefill-backend grpc!
    shutdown-timeout
0.19.0.. kv-cache-dtype-skip-layers+ lora-target-modules+ mm-tensor-ipc reasoning-config renderer-num-workers
    scheduler-reserve-full-isl!
0.20.0.. enable-flash-late-interaction! enable-mamba-cache-stochastic-rounding! ir-op-priority mamba-backend
    mamba-cache-philox-rounds numa-bind! numa-bind-cpus+ numa-bind-nodes+
0.21.0.. fingerprint-mode fingerprint-value mm-encoder-attn-dtype mm-encoder-fp8-scale-path
    mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path safetensors-prefetch-block-size
    safetensors-prefetch-num-threads
0.22.0.. cpu-distributed-timeout-seconds data-parallel-multi-port-external-lb!/-dpm data-parallel-supervisor-port
    dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
    enable-cumem-allocator! enable-mixed-moe-lora-format! linear-backend quantization-config spec-method spec-model
    spec-tokens use-fp64-gumbel!
0.24.0.. device-ids diffusion-config/-dc jit-monitor-verbose! prefill-schedule-interval watermark
0.25.0.. enable-per-request-metrics! jit-monitor-mode mm-ipc-gpu-memory-gb model-class-overrides
0.26.0.. enable-moe-shared-loras! max-num-scheduled-tokens prefix-match-unit
0.26.0..0.29.0 enable-bf16x3-router-gemm!
0.27.0.. cohere-format cohere-is-reasoning-model! enable-fault-tolerance! fault-tolerance-config kda-prefill-backend
    mamba-ssu-algorithm mm-hasher-algorithm replayssm-buffer-len use-replayssm! video-pruning-method
0.28.0.. ec-manager-config mm-device-do-normalize! mm-processor-device return-sampling-mask!
0.29.0.. dcp-q-replicate! enable-batch-sharded-sampling! enable-trace-replay! max-num-queued-reqs max-num-queued-tokens
    per-request-spec-decode-metrics prefix-cache-retention-interval sse-keep-alive-interval
0.30.0.. dp-sync-interval elastic-ep-max-dp-size enable-nccl-comm-suspend! enable-scale-out! engram-config
    kda-decode-backend sparse-indexer-topk-backend watermark-config
0.30.0..0.30.0 enable-mamba-fine-grained-prefix-cache!
0.31.0.. anthropic-disabled-thinking-effort aux-output-config device-memory-utilization
    enable-mamba-shared-prefix-checkpoint! log-level logging-config long-prefill-token-threshold-adaptive!
    max-lora-cls-labels max-num-active-seqs sleep-preserve-parameter-names+ swa-bounded-replay! tool-strict-level
    trust-request-mm-kwargs!
0.32.0.. custom-histogram-buckets enable-hc-sp! enable-shm-tensor-arena! grpc-port sleep-mode-offload-cudagraph!
0.33.0.. monokernel! reasoning-effort-map sleep-mode-backend watchdog-config
0.34.0.. cache-aware-admission-threshold cache-aware-admission-window checkpoint-prepare-on-startup!
    enable-extensible-kv-cache! headless-client-handshake-address max-num-inflight-kv-loads shuffle-safetensors-files!
0.35.0.. async-scheduling-depth data-parallel-coordinator-startup-timeout-seconds dbo-schedule ec-events-config
    enable-lora-embedding-modules! encoder-cache-size lora-split-k-reduction mamba-prefill-backend masked-token-ids+
    max-async-kv-loads-per-step max-expert-lora-rank max-tokenize-tokens mm-shm-cache-buffer-name mm-tensor-refs-config
    pp-microbatch-min-tokens
"""

# vLLM's own log suggests the second, an abbreviation.
_LONG_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
}

# Each of these sets one key of --speculative-config.
SPECULATIVE_KEYS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}

# Old releases took True or False after these switches (`StoreBoolean`).
TAKE_FALSE = ("--enable-chunked-prefill", "--multi-step-stream-outputs", "--disable-logprobs-during-spec-decoding")

# Often recommended, and in no release.
INVENTED = ("--enable-flash-attn", "--disable-continuous-batching")


RELEASES = [parse_version(release) or NEWEST for release in _RELEASES.split()]
_ROWS = [
    (f"--{name}", kind, short, (parse_version(first) or NEWEST, parse_version(last) or RELEASES[-1]))
    for first, last, words in re.findall(r"(?m)^(\S+)\.\.(\S*)(.*(?:\n .*)*)", _FLAGS)
    for name, kind, short in re.findall(r"([\w-]+)([!+]?)/?(\S*)", words)
]
LIFETIMES: dict[str, tuple[Version, Version]] = {flag: lifetime for flag, _, _, lifetime in _ROWS}
SWITCHES, LISTS = ({flag for flag, kind, _, _ in _ROWS if kind == mark} for mark in "!+")
ALIASES = {short: flag for flag, _, short, _ in _ROWS if short} | _LONG_ALIASES
# From this release on, `--disable-x` turns `--enable-x` off, and the reverse (`EnableDisableAction`).
OPPOSITES_SINCE = (0, 33, 0)
OPPOSITES = {
    flag: flag.replace("--enable-", "--disable-") if "--enable-" in flag else flag.replace("--disable-", "--enable-")
    for flag in SWITCHES - {"--disable-log-stats"}
    if flag.startswith(("--enable-", "--disable-")) and LIFETIMES[flag][1] >= OPPOSITES_SINCE
}
