apiVersion: v2
name: stack
description: A made-up chart in the shape of vLLM's production-stack. It takes no extra containers.
version: 1.0.0
