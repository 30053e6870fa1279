{{- $router := dict "image" "lmcache/lmstack-router:latest" "args" (list "--port" "8000" "--routing-logic" "session") }}
{{- $cache := dict "image" .Values.image "command" (list "/opt/venv/bin/lmcache_server" "0.0.0.0" "8080") }}
{{- range $name, $container := dict "router-container" $router "lmcache-server" $cache }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-vllm-{{ $name }}
spec:
  selector:
    matchLabels: {part: {{ $name }}}
  template:
    metadata:
      labels: {part: {{ $name }}}
    spec:
      containers:
        - {{ merge (dict "name" $name) $container | toJson }}
{{- end }}
