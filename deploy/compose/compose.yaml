# vLLM, oomwatch, Prometheus and Grafana on one machine. Every port is published on loopback only.
name: oomwatch

x-service: &service
  # Not on-failure: vLLM exits with status 0 after its engine has run out of memory.
  restart: unless-stopped
  # Unlike the default driver, this one rotates.
  logging: {driver: local}

services:
  vllm:
    <<: *service
    image: ${VLLM_IMAGE:-vllm/vllm-openai:latest}
    entrypoint: [python3, /opt/tee_log.py, /var/log/vllm/vllm.log, vllm, serve]
    command: ["${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}", --port, "8000"]
    environment: [HF_TOKEN]
    shm_size: 8gb
    stop_grace_period: 1m
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - ../tee_log.py:/opt/tee_log.py:ro
      - vllm-log:/var/log/vllm
      - models:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  oomwatch:
    <<: *service
    image: oomwatch:local
    pull_policy: build
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    # To see vLLM's processes under the PIDs that NVML reports. In vLLM's own PID namespace it would die with vLLM.
    pid: host
    # So that incidents name the machine, not this container's id.
    uts: host
    environment:
      OOMWATCH_VLLM_URL: http://vllm:8000
      OOMWATCH_LOG: /var/log/vllm/vllm.log
      OOMWATCH_PUBLIC_URL: ${OOMWATCH_PUBLIC_URL:-http://localhost:9877}
      # Passed on where they are set.
      OOMWATCH_WEBHOOK_URL:
      OOMWATCH_WEBHOOK_FORMAT:
      HF_HOME: /models
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:9877:9877"]
    volumes:
      - vllm-log:/var/log/vllm:ro
      - models:/models:ro
      - oomwatch-data:/var/lib/oomwatch
    deploy:
      resources:
        limits: {cpus: "0.5", memory: 256M}
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus-data:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/server.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/oomwatch.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/oomwatch.yaml:ro
      - ../../dashboards/server.json:/etc/grafana/dashboards/server.json:ro
      - ../../dashboards/fleet.json:/etc/grafana/dashboards/fleet.json:ro
      - grafana-data:/var/lib/grafana

volumes:
  vllm-log:
  models:
  oomwatch-data:
  prometheus-data:
  grafana-data:
