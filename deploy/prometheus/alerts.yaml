# Every alert has a `cause` label and a section in docs/runbook.md. None fires on high but steady GPU use.
groups:
  - name: oomwatch
    rules:
      # Any one of three signs. The timestamp needs no earlier 0 and survives oomwatch's restart. The counter sees
      # incidents that follow each other within a scrape. A new counter above 0 covers an incident without a time.
      - alert: OomwatchOutOfMemory
        expr: |
          max without (phase, report) (
            max_over_time(oomwatch_last_incident_timestamp_seconds{fatal="true", cause!~"killed|not_memory"}[15m])
          ) > time() - 15 * 60
          or
          increase(oomwatch_incidents_total{fatal="true", cause!~"killed|not_memory"}[15m]) > 0
          or (
            oomwatch_incidents_total{fatal="true", cause!~"killed|not_memory"} > 0
            unless oomwatch_incidents_total offset 15m
            unless on (job, instance) oomwatch_last_incident_timestamp_seconds
          )
        labels:
          severity: critical
        annotations:
          summary: "vLLM on {{ $labels.instance }} ran out of memory: {{ $labels.cause }}"
          # Looked up rather than joined, so that a model name that arrives late doesn't make a second alert.
          description: &server >-
            {{ range printf "oomwatch_info{job=%q,instance=%q}" $labels.job $labels.instance | query -}}
            {{ if ne .Labels.provenance "real" }}[{{ .Labels.provenance }}] {{ end -}}
            Model {{ or .Labels.model "unknown" }}, vLLM {{ or .Labels.vllm_version "unknown" }}.{{ end }}
          report_url: &report >-
            {{ range printf "oomwatch_last_incident_timestamp_seconds{job=%q,instance=%q,cause=%q}"
            $labels.job $labels.instance (or $labels.cause "kv_exhaustion") | query }}{{ .Labels.report }}{{ end }}
          runbook_url: docs/runbook.md#oomwatchoutofmemory

      # Reports are counted too, because under `oomwatch run` the counter starts again with every crash.
      - alert: OomwatchCrashLoop
        expr: |
          count without (phase, report) (
            max_over_time(oomwatch_last_incident_timestamp_seconds{fatal="true"}[1h]) > time() - 60 * 60
          ) >= 3
          or
          oomwatch_incidents_total{fatal="true"} - min_over_time(oomwatch_incidents_total{fatal="true"}[1h]) >= 3
        labels:
          severity: critical
        annotations:
          summary: "vLLM on {{ $labels.instance }} failed {{ $value }} times within an hour: {{ $labels.cause }}"
          description: *server
          report_url: *report
          runbook_url: docs/runbook.md#oomwatchcrashloop

      - alert: OomwatchKvExhaustion
        expr: oomwatch_kv_exhausted == 1
        for: 5m
        labels:
          severity: warning
          cause: kv_exhaustion
        annotations:
          summary: "The KV pool on {{ $labels.instance }} stays full: requests wait or are preempted"
          description: *server
          report_url: *report
          runbook_url: docs/runbook.md#oomwatchkvexhaustion

      # Low headroom is left out: it is a standing property of the flags, and holds under steady use.
      - alert: OomwatchForecast
        expr: oomwatch_warning{kind!="low_headroom"} == 1
        for: 2m
        labels:
          severity: warning
          cause: "{{ $labels.kind }}"
        annotations:
          summary: "Memory on {{ $labels.instance }} is heading for its limit: {{ $labels.kind }}"
          description: *server
          runbook_url: docs/runbook.md#oomwatchforecast

      # Another container's memory often shows as unattributed. Only a GPU that vLLM is known to use counts.
      - alert: OomwatchGpuNeighbour
        expr: |
          sum without (owner) (oomwatch_gpu_memory_owner_bytes{owner!="vllm"}) > 2 ^ 30
          and ignoring (owner) oomwatch_gpu_memory_owner_bytes{owner="vllm"} > 0
        for: 5m
        labels:
          severity: warning
          cause: other_process
        annotations:
          summary: "{{ $value | humanize1024 }}B of GPU {{ $labels.gpu }} on {{ $labels.instance }} is not vLLM's"
          description: *server
          runbook_url: docs/runbook.md#oomwatchgpuneighbour

      # A source that is off or waiting is not blind, nor are the metrics or the probe of a vLLM that isn't serving.
      - alert: OomwatchSourceBlind
        expr: |
          max without (state) (oomwatch_source_state{state="down"}) == 1
          unless (
            oomwatch_source_up{source=~"vllm_metrics|probe"}
            and on (job, instance) oomwatch_phase{phase=~"load|down"} == 1
          )
        for: 5m
        labels:
          severity: warning
          cause: source_down
        annotations:
          summary: "oomwatch on {{ $labels.instance }} cannot read its {{ $labels.source }} source"
          description: *server
          runbook_url: docs/runbook.md#oomwatchsourceblind

      - alert: OomwatchUnreachable
        expr: up == 0 and on (job, instance) (up{job=~"(.*/)?oomwatch"} or last_over_time(oomwatch_info[1h]))
        for: 5m
        labels:
          severity: warning
          cause: scrape_failed
        annotations:
          summary: "Prometheus cannot scrape oomwatch on {{ $labels.instance }}"
          runbook_url: docs/runbook.md#oomwatchunreachable
