# For `promtool test rules`. All series are simulated. The clock starts at 0, with a sample a minute.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: an OOM fires for a quarter of an hour, with its cause and its report
    interval: 1m
    input_series:
      - series: oomwatch_info{job="j",instance="a",model="m",vllm_version="0.32.0",provenance="real"}
        values: 1x60
      - series: oomwatch_incidents_total{job="j",instance="a",cause="logprobs",fatal="true"}
        values: 0x19 1x40
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="logprobs",fatal="true",phase="prefill",report="/r/1"}
        values: _x20 1190x40
    alert_rule_test:
      - {alertname: OomwatchOutOfMemory, eval_time: 19m}
      - alertname: OomwatchOutOfMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: &oom {job: j, instance: a, cause: logprobs, fatal: "true", severity: critical}
            exp_annotations:
              summary: "vLLM on a ran out of memory: logprobs"
              description: Model m, vLLM 0.32.0.
              report_url: /r/1
              runbook_url: docs/runbook.md#oomwatchoutofmemory
      - {alertname: OomwatchOutOfMemory, eval_time: 36m}
      - {alertname: OomwatchCrashLoop, eval_time: 21m}

  - name: the first OOM fires although Prometheus never saw the 0, and simulated data says so
    interval: 1m
    input_series:
      - series: oomwatch_info{job="j",instance="a",provenance="simulated"}
        values: _x20 1x40
      - series: oomwatch_incidents_total{job="j",instance="a",cause="logprobs",fatal="true"}
        values: _x20 1x40
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="logprobs",fatal="true",phase="prefill",report="/r/1"}
        values: _x20 1190x40
    alert_rule_test:
      - alertname: OomwatchOutOfMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: *oom
            exp_annotations:
              summary: "vLLM on a ran out of memory: logprobs"
              description: "[simulated] Model unknown, vLLM unknown."
              report_url: /r/1
              runbook_url: docs/runbook.md#oomwatchoutofmemory

  - name: it fires on a counter alone, new or rising, and on a timestamp alone after oomwatch's restart
    interval: 1m
    input_series:
      - series: oomwatch_incidents_total{job="j",instance="new",cause="logprobs",fatal="true"}
        values: _x20 1x40
      - series: oomwatch_incidents_total{job="j",instance="rising",cause="logprobs",fatal="true"}
        values: 0x19 1x40
      - series: oomwatch_incidents_total{job="j",instance="restarted",cause="logprobs",fatal="true"}
        values: 0x60
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="restarted",cause="logprobs",fatal="true",phase="prefill",report="/r/1"}
        values: _x20 1190x40
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="OomwatchOutOfMemory",alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{instance="new"}', value: 1}
          - {labels: '{instance="rising"}', value: 1}
          - {labels: '{instance="restarted"}', value: 1}
      - {expr: ALERTS, eval_time: 40m, exp_samples: []}

  - name: no OOM for an old one first scraped now, for a full pool, or for a death of another kind
    interval: 1m
    input_series:
      - series: oomwatch_incidents_total{job="j",instance="a",cause="logprobs",fatal="true"}
        values: _x40 1x10
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="logprobs",fatal="true",phase="prefill",report="/r/1"}
        values: _x40 60x10
      - series: oomwatch_incidents_total{job="j",instance="b",cause="kv_exhaustion",fatal="false"}
        values: 0x39 5x10
      - series: oomwatch_incidents_total{job="j",instance="b",cause="not_memory",fatal="true"}
        values: 0x39 1x10
      - series: oomwatch_incidents_total{job="j",instance="b",cause="killed",fatal="true"}
        values: 0x39 1x10
    promql_expr_test:
      - {expr: ALERTS, eval_time: 41m, exp_samples: []}

  - name: the third failure within an hour is a crash loop, counted by reports where the counter keeps starting again
    interval: 1m
    input_series:
      - series: oomwatch_incidents_total{job="j",instance="a",cause="not_memory",fatal="true"}
        values: 0x90
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="not_memory",fatal="true",phase="load",report="/r/1"}
        values: _x5 300x9 stale
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="not_memory",fatal="true",phase="load",report="/r/2"}
        values: _x15 900x9 stale
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="not_memory",fatal="true",phase="load",report="/r/3"}
        values: _x25 1500x65
    alert_rule_test:
      - {alertname: OomwatchCrashLoop, eval_time: 24m}
      - alertname: OomwatchCrashLoop
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, instance: a, cause: not_memory, fatal: "true", severity: critical}
            exp_annotations:
              summary: "vLLM on a failed 3 times within an hour: not_memory"
              description: ""
              report_url: /r/3
              runbook_url: docs/runbook.md#oomwatchcrashloop
      - {alertname: OomwatchCrashLoop, eval_time: 66m}

  - name: a loop faster than the scrapes is counted by the counter, and two failures are no loop
    interval: 1m
    input_series:
      - series: oomwatch_incidents_total{job="j",instance="fast",cause="killed",fatal="true"}
        values: 0 3x5
      - series: oomwatch_incidents_total{job="j",instance="twice",cause="killed",fatal="true"}
        values: 0 2x5
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS)
        eval_time: 1m
        exp_samples: [{labels: '{alertname="OomwatchCrashLoop",instance="fast"}', value: 1}]

  - name: KV exhaustion fires once it has lasted
    interval: 1m
    input_series:
      - series: oomwatch_kv_exhausted{job="j",instance="a"}
        values: 1x3 0x5 1x20
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="kv_exhaustion",fatal="false",phase="kv_growth",report="/r/1"}
        values: 600x30
    alert_rule_test:
      - {alertname: OomwatchKvExhaustion, eval_time: 3m}
      - {alertname: OomwatchKvExhaustion, eval_time: 14m}
      - alertname: OomwatchKvExhaustion
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, instance: a, cause: kv_exhaustion, severity: warning}
            exp_annotations:
              summary: "The KV pool on a stays full: requests wait or are preempted"
              description: ""
              report_url: /r/1
              runbook_url: docs/runbook.md#oomwatchkvexhaustion

  - name: a forecast fires unless it passes at once
    interval: 1m
    input_series:
      - series: oomwatch_warning{job="j",instance="a",kind="host_creep"}
        values: 1 1 0 0 1x5
    alert_rule_test:
      - {alertname: OomwatchForecast, eval_time: 1m}
      - alertname: OomwatchForecast
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, instance: a, kind: host_creep, cause: host_creep, severity: warning}
            exp_annotations:
              summary: "Memory on a is heading for its limit: host_creep"
              description: ""
              runbook_url: docs/runbook.md#oomwatchforecast

  - name: a GPU that is steadily 99% full fires nothing
    interval: 1m
    input_series:
      - {series: 'oomwatch_gpu_memory_capacity_bytes{job="j",instance="a",gpu="0"}', values: 24000000000x120}
      - {series: 'oomwatch_gpu_memory_used_bytes{job="j",instance="a",gpu="0"}', values: 23800000000x120}
      - {series: 'oomwatch_gpu_memory_peak_bytes{job="j",instance="a",gpu="0"}', values: 23800000000x120}
      - {series: 'oomwatch_gpu_memory_headroom_bytes{job="j",instance="a",gpu="0"}', values: 200000000x120}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="0",owner="vllm"}', values: 23500000000x120}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="0",owner="unattributed"}', values: 300000000x120}
      - {series: 'oomwatch_warning{job="j",instance="a",kind="low_headroom"}', values: 1x120}
      - {series: 'oomwatch_kv_usage_ratio{job="j",instance="a"}', values: 0.85x120}
      - {series: 'oomwatch_kv_exhausted{job="j",instance="a"}', values: 0x120}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[2h])", eval_time: 2h, exp_samples: []}

  - name: a neighbour that fills the GPU fires, seen or hidden, but only on a GPU that vLLM uses
    interval: 1m
    input_series:
      - {series: 'oomwatch_gpu_memory_capacity_bytes{job="j",instance="a",gpu="0"}', values: 11500000000x10}
      - {series: 'oomwatch_gpu_memory_used_bytes{job="j",instance="a",gpu="0"}', values: 11147483648x10}
      - {series: 'oomwatch_gpu_memory_capacity_bytes{job="j",instance="a",gpu="1"}', values: 9100000000x10}
      - {series: 'oomwatch_gpu_memory_used_bytes{job="j",instance="a",gpu="1"}', values: 9000000000x10}
      - {series: 'oomwatch_gpu_memory_capacity_bytes{job="j",instance="a",gpu="2"}', values: 9100000000x10}
      - {series: 'oomwatch_gpu_memory_used_bytes{job="j",instance="a",gpu="2"}', values: 9000000000x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="0",owner="vllm"}', values: 9000000000x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="0",owner="other"}', values: 1073741824x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="0",owner="unattributed"}', values: 1073741824x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="1",owner="vllm"}', values: 0x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="1",owner="other"}', values: 9000000000x10}
      - {series: 'oomwatch_gpu_memory_owner_bytes{job="j",instance="a",gpu="2",owner="unattributed"}', values: 9000000000x10}
    alert_rule_test:
      - {alertname: OomwatchGpuNeighbour, eval_time: 4m}
      - alertname: OomwatchGpuNeighbour
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: j, instance: a, gpu: "0", cause: other_process, severity: warning}
            exp_annotations:
              summary: 2GiB of GPU 0 on a is not vLLM's
              description: ""
              runbook_url: docs/runbook.md#oomwatchgpuneighbour

  - name: a source that is down is blind; one that is off or waiting is not, nor are the metrics during load
    interval: 1m
    input_series:
      - {series: 'oomwatch_phase{job="j",instance="a",phase="load"}', values: 1x19 0x10}
      - {series: 'oomwatch_source_up{job="j",instance="a",source="nvml"}', values: 0x30}
      - {series: 'oomwatch_source_state{job="j",instance="a",source="nvml",state="off"}', values: 1x30}
      - {series: 'oomwatch_source_state{job="j",instance="a",source="nvml",state="down"}', values: 0x30}
      - {series: 'oomwatch_source_up{job="j",instance="a",source="log"}', values: 0x30}
      - {series: 'oomwatch_source_state{job="j",instance="a",source="log",state="waiting"}', values: 1x30}
      - {series: 'oomwatch_source_up{job="j",instance="a",source="vllm_metrics"}', values: 0x30}
      - {series: 'oomwatch_source_state{job="j",instance="a",source="vllm_metrics",state="down"}', values: 1x30}
    alert_rule_test:
      - {alertname: OomwatchSourceBlind, eval_time: 19m}
      - alertname: OomwatchSourceBlind
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, instance: a, source: vllm_metrics, cause: source_down, severity: warning}
            exp_annotations:
              summary: oomwatch on a cannot read its vllm_metrics source
              description: ""
              runbook_url: docs/runbook.md#oomwatchsourceblind

  - name: a probe is blind only if it is down while vLLM serves
    interval: 1m
    input_series:
      - {series: 'oomwatch_phase{job="j",instance="loading",phase="load"}', values: 1x10}
      - {series: 'oomwatch_source_up{job="j",instance="loading",source="probe"}', values: 0x10}
      - {series: 'oomwatch_source_state{job="j",instance="loading",source="probe",state="down"}', values: 1x10}
      - {series: 'oomwatch_source_up{job="j",instance="off",source="probe"}', values: 0x10}
      - {series: 'oomwatch_source_state{job="j",instance="off",source="probe",state="off"}', values: 1x10}
      - {series: 'oomwatch_source_state{job="j",instance="off",source="probe",state="down"}', values: 0x10}
      - {series: 'oomwatch_source_up{job="j",instance="serving",source="probe"}', values: 0x10}
      - {series: 'oomwatch_source_state{job="j",instance="serving",source="probe",state="down"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS)
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OomwatchSourceBlind",instance="serving"}', value: 1}]

  - name: any other source that is down is blind during load too
    interval: 1m
    input_series:
      - {series: 'oomwatch_phase{job="j",instance="a",phase="load"}', values: 1x10}
      - {series: 'oomwatch_source_up{job="j",instance="a",source="log"}', values: 0x10}
      - {series: 'oomwatch_source_state{job="j",instance="a",source="log",state="down"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, source) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="OomwatchSourceBlind",source="log"}', value: 1}]

  - name: a sidecar that stops answering fires, known by its job or its past; other targets don't
    interval: 1m
    input_series:
      - {series: 'up{job="j",instance="a"}', values: 1x4 0x10}
      - {series: 'oomwatch_info{job="j",instance="a",provenance="real"}', values: 1x4 stale}
      - {series: 'up{job="vllm/oomwatch",instance="b"}', values: 1x5 0x10}
      - {series: 'up{job="node",instance="c"}', values: 0x15}
    alert_rule_test:
      - {alertname: OomwatchUnreachable, eval_time: 9m}
      - alertname: OomwatchUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, instance: a, cause: scrape_failed, severity: warning}
            exp_annotations:
              summary: Prometheus cannot scrape oomwatch on a
              description: Model unknown, vLLM unknown.
              runbook_url: docs/runbook.md#oomwatchunreachable
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{instance="a"}', value: 1}, {labels: '{instance="b"}', value: 1}]

  - name: a stall fires, and says where it is
    interval: 1m
    input_series:
      - series: oomwatch_info{job="j",instance="a",pod="chat-1",model="m",vllm_version="0.35.0",provenance="real"}
        values: 1x10
      - series: oomwatch_server_info{job="j",instance="a",pod="chat-1",model="m",vllm_version="0.35.0",provenance="real",origin_host="chat-1",origin_namespace="prod",origin_pod="chat-1",origin_node="gpu-7",origin_workload="chat",replica_node_rank="0"}
        values: 1x10
      - series: oomwatch_server_info{job="j",instance="a",pod="earlier-at-this-address",provenance="real"}
        values: 5x10
      - {series: 'oomwatch_warning{job="j",instance="a",pod="chat-1",kind="stalled"}', values: 0 0 1x5 0x2}
    alert_rule_test:
      - {alertname: OomwatchStalled, eval_time: 2m}
      - alertname: OomwatchStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: j, instance: a, pod: chat-1, kind: stalled, cause: stalled, severity: critical}
            exp_annotations:
              summary: vLLM on a has requests and makes no progress
              description: Model m, vLLM 0.35.0. Workload chat. Namespace prod. Pod chat-1. Node gpu-7. Node rank 0.
              runbook_url: docs/runbook.md#oomwatchstalled
      - {alertname: OomwatchForecast, eval_time: 7m}
      - {alertname: OomwatchStalled, eval_time: 8m}

  - name: a server that stays down fires after ten minutes, and is still described while it can't be scraped
    interval: 1m
    input_series:
      - {series: 'up{job="j",instance="a"}', values: 1x19 0x20}
      - {series: 'oomwatch_server_info{job="j",instance="a",model="m",provenance="real",origin_host="box"}', values: 1x19 stale}
      - {series: 'oomwatch_phase{job="j",instance="a",phase="down"}', values: 0x4 1x14 stale}
      - series: oomwatch_last_incident_timestamp_seconds{job="j",instance="a",cause="killed",fatal="true",phase="decode",report="/r/1"}
        values: _x5 290x14 stale
    alert_rule_test:
      - {alertname: OomwatchServerDown, eval_time: 14m}
      - alertname: OomwatchServerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: &down {job: j, instance: a, cause: down, severity: critical}
            exp_annotations:
              summary: vLLM on a is down, or keeps failing to start
              description: Model m, vLLM unknown. Host box.
              report_url: /r/1
              runbook_url: docs/runbook.md#oomwatchserverdown
      - alertname: OomwatchServerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: *down
            exp_annotations:
              summary: vLLM on a is down, or keeps failing to start
              description: Model m, vLLM unknown. Host box.
              report_url: ""
              runbook_url: docs/runbook.md#oomwatchserverdown

  - name: a shrunk pool is news for an hour after each start
    interval: 1m
    input_series:
      - {series: 'oomwatch_warning{job="j",instance="a",kind="shrunk"}', values: 1x89 0x4 1x30}
    alert_rule_test:
      - alertname: OomwatchShrunk
        eval_time: 59m
        exp_alerts: &shrunk
          - exp_labels: {job: j, instance: a, kind: shrunk, cause: shrunk, severity: info}
            exp_annotations:
              summary: vLLM on a has a smaller KV pool or less headroom than at its last start
              description: ""
              runbook_url: docs/runbook.md#oomwatchshrunk
      - {alertname: OomwatchShrunk, eval_time: 61m}
      - {alertname: OomwatchShrunk, eval_time: 100m, exp_alerts: *shrunk}

  - name: stale files fire until they are removed
    interval: 1m
    input_series:
      - {series: 'oomwatch_warning{job="j",instance="a",kind="stale_files"}', values: 1x9 0x5}
    alert_rule_test:
      - alertname: OomwatchStaleFiles
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: j, instance: a, kind: stale_files, cause: stale_files, severity: warning}
            exp_annotations:
              summary: Files that an earlier vLLM left in /dev/shm hold memory on a
              description: ""
              runbook_url: docs/runbook.md#oomwatchstalefiles
      - {alertname: OomwatchStaleFiles, eval_time: 10m}
