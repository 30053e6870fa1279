# After compose.yaml: loads the probe into vLLM. Its image stays the same.
services:
  vllm:
    environment:
      PYTHONPATH: /opt/oomwatch-probe
      OOMWATCH_PROBE_SOCKET: /run/oomwatch/probe.sock
    volumes:
      - ../../oomwatch/probe:/opt/oomwatch-probe:ro
      - probe-socket:/run/oomwatch:ro

  oomwatch:
    environment:
      OOMWATCH_PROBE_SOCKET: /run/oomwatch/probe.sock
    volumes:
      - probe-socket:/run/oomwatch

volumes:
  # A plain volume would be root's, and oomwatch could not make its socket there.
  probe-socket:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1m,uid=65532,mode=755"}
