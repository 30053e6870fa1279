image: lmcache/vllm-openai:latest
models:
  - {name: chat, url: Qwen/Qwen3-8B, adapters: true}
  - {name: private, url: meta-llama/Llama-3.1-8B, account: true}
  - {name: prefill, url: Qwen/Qwen3-8B, disaggregated: true}
