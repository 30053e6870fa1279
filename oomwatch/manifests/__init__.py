"""Kubernetes manifests: their text, the pods in them that run vLLM, and the sidecar for those."""
