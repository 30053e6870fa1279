# Every alert has a `cause` label and a section in docs/runbook.md. None fires on high but steady GPU use.
# Joins include `pod`, if the target has that label, because a new pod may get an old one's address.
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
            unless on (job, instance, pod) oomwatch_last_incident_timestamp_seconds
          )
        labels:
          severity: critical
        annotations:
          summary: "vLLM on {{ $labels.instance }} ran out of memory: {{ $labels.cause }}"
          # Looked up rather than joined, so that a model name that arrives late doesn't make a second alert.
          # The first that exists wins: the incident's own start, the present, or the last hour of a pod that is gone.
          # An older sidecar has only oomwatch_info.
          description: &server >-
            {{ $here := printf "{job=%q,instance=%q,pod=%q}" $labels.job $labels.instance $labels.pod -}}
            {{ $first := print "oomwatch_server_info" $here -}}
            {{ if $labels.fatal }}{{ $first = print "oomwatch_last_incident_info" $here }}{{ end -}}
            {{ $past := printf "count_over_time(oomwatch_server_info%[1]s[1h]) or on () count_over_time(oomwatch_info%[1]s[1h])" $here -}}
            {{ range printf "topk(1, %s or on () oomwatch_info%s or on () %s)" $first $here $past | query -}}
            {{ if ne .Labels.provenance "real" }}[{{ .Labels.provenance }}] {{ end -}}
            Model {{ or .Labels.model "unknown" }}, vLLM {{ or .Labels.vllm_version "unknown" }}.
            {{- with .Labels.origin_workload }} Workload {{ . }}.{{ end }}
            {{- with .Labels.origin_namespace }} Namespace {{ . }}.{{ end }}
            {{- with .Labels.origin_pod }} Pod {{ . }}.{{ else }}
            {{- with .Labels.origin_host }} Host {{ . }}.{{ end }}{{ end }}
            {{- with .Labels.origin_node }} Node {{ . }}.{{ end }}
            {{- with .Labels.replica_node_rank }} Node rank {{ . }}.{{ end }}{{ end }}
          report_url: &report >-
            {{ range printf "oomwatch_last_incident_timestamp_seconds{job=%q,instance=%q,pod=%q,cause=%q}"
            $labels.job $labels.instance $labels.pod (or $labels.cause "kv_exhaustion") | query -}}
            {{ .Labels.report }}{{ end }}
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

      # A first load may take any time, so `load` counts only after a start has failed. The signs of that last longer
      # than `for`. Once it fires, it holds through every further load, until vLLM serves.
      # `up` bridges the gaps in which `oomwatch run` is down with vLLM, and ends when a pod is deleted.
      - alert: OomwatchServerDown
        expr: |
          (group without (phase) (oomwatch_phase) or up)
          and on (job, instance, pod) (
            oomwatch_phase{phase="down"} == 1
            or max_over_time(oomwatch_last_incident_timestamp_seconds{fatal="true", phase="load"}[15m]) > time() - 15 * 60
            or increase(oomwatch_restarts_total[15m]) >= 2
            or (
              increase(oomwatch_restarts_total[15m]) > 0
              unless on (job, instance, pod) max_over_time(oomwatch_phase{phase!~"load|down|unknown"}[15m]) == 1
            )
            or ALERTS{alertname="OomwatchServerDown", alertstate="firing"}
          )
          unless on (job, instance, pod) (
            oomwatch_should_serve == 0
            or oomwatch_phase{phase!~"load|down|unknown"} == 1
            or (oomwatch_phase{phase="unknown"} == 1 and oomwatch_phase offset 1m == 1)
          )
        for: 10m
        labels:
          severity: critical
          cause: down
        annotations:
          summary: "vLLM on {{ $labels.instance }} is down, or keeps failing to start"
          description: *server
          report_url: >-
            {{ range printf "oomwatch_last_incident_timestamp_seconds{job=%q,instance=%q,pod=%q,fatal='true'}"
            $labels.job $labels.instance $labels.pod | query }}{{ .Labels.report }}{{ end }}
          runbook_url: docs/runbook.md#oomwatchserverdown

      # The warning itself waits for a minute or more.
      - alert: OomwatchStalled
        expr: oomwatch_warning{kind="stalled"} == 1
        for: 30s
        labels:
          severity: critical
          cause: stalled
        annotations:
          summary: "vLLM on {{ $labels.instance }} has requests and makes no progress"
          description: *server
          runbook_url: docs/runbook.md#oomwatchstalled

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

      # Low headroom is left out: it follows from the flags, and holds under steady use. A filling cache is harmless.
      - alert: OomwatchForecast
        expr: oomwatch_warning{kind=~"gpu_creep|host_creep|neighbour_growing|kv_filling"} == 1
        for: 2m
        labels:
          severity: warning
          cause: "{{ $labels.kind }}"
        annotations:
          summary: "Memory on {{ $labels.instance }} is heading for its limit: {{ $labels.kind }}"
          description: *server
          runbook_url: docs/runbook.md#oomwatchforecast

      # The warning holds until the next start, but it is news only for an hour.
      - alert: OomwatchShrunk
        expr: |
          oomwatch_warning{kind="shrunk"} == 1
          unless (min_over_time(oomwatch_warning{kind="shrunk"}[1h]) == 1 and oomwatch_warning offset 1h)
        for: 2m
        labels:
          severity: info
          cause: shrunk
        annotations:
          summary: "vLLM on {{ $labels.instance }} has a smaller KV pool or less headroom than at its last start"
          description: *server
          runbook_url: docs/runbook.md#oomwatchshrunk

      - alert: OomwatchStaleFiles
        expr: oomwatch_warning{kind="stale_files"} == 1
        for: 5m
        labels:
          severity: warning
          cause: stale_files
        annotations:
          summary: "Files that an earlier vLLM left in /dev/shm hold memory on {{ $labels.instance }}"
          description: *server
          runbook_url: docs/runbook.md#oomwatchstalefiles

      # Another container's memory often shows as unattributed. Only a GPU that vLLM is known to use counts.
      # Sharing is no fault. So the neighbour must be a leftover, cut into vLLM's budget, fill the GPU, or grow.
      # Growth must show in three spans in a row. A second server's start is shorter than that.
      - alert: OomwatchGpuNeighbour
        expr: |
          sum without (owner) (oomwatch_gpu_memory_owner_bytes{owner!="vllm"}) > 2 ^ 30
          and ignoring (owner) oomwatch_gpu_memory_owner_bytes{owner="vllm"} > 0
          and (
            oomwatch_gpu_memory_leftover_bytes > 0
            or oomwatch_gpu_memory_capacity_bytes - sum without (owner) (oomwatch_gpu_memory_owner_bytes{owner!="vllm"})
              < oomwatch_gpu_memory_budget_bytes
            or oomwatch_gpu_memory_capacity_bytes - oomwatch_gpu_memory_used_bytes < 2 ^ 29
            or (oomwatch_gpu_memory_used_bytes and on (job, instance, pod) oomwatch_warning{kind="neighbour_growing"} == 1)
            or (
              sum without (owner) (delta(oomwatch_gpu_memory_owner_bytes{owner!="vllm"}[10m])) > 2 ^ 29
              and sum without (owner) (delta(oomwatch_gpu_memory_owner_bytes{owner!="vllm"}[10m] offset 10m)) > 2 ^ 29
              and sum without (owner) (delta(oomwatch_gpu_memory_owner_bytes{owner!="vllm"}[10m] offset 20m)) > 2 ^ 29
            )
          )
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
            and on (job, instance, pod) oomwatch_phase{phase=~"load|down"} == 1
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
        expr: up == 0 and on (job, instance, pod) (up{job=~"(.*/)?oomwatch"} or last_over_time(oomwatch_info[1h]))
        for: 5m
        labels:
          severity: warning
          cause: scrape_failed
        annotations:
          summary: "Prometheus cannot scrape oomwatch on {{ $labels.instance }}"
          description: *server
          runbook_url: docs/runbook.md#oomwatchunreachable
