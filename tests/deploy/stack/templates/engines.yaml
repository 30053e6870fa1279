{{- range .Values.models }}
{{- $name := printf "%s-%s-deployment-vllm" $.Release.Name .name }}
{{- if .account }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name | quote }}
  namespace: {{ $.Release.Namespace }}
spec:
  selector:
    matchLabels: {engine: {{ $name }}}
  template:
    metadata:
      labels: {engine: {{ $name }}}
    spec:
      {{- if .account }}
      serviceAccountName: {{ $name }}
      {{- end }}
      {{- if .disaggregated }}
      hostIPC: true
      hostPID: true
      {{- end }}
      containers:
        - name: "vllm"
          image: {{ $.Values.image }}
          command: ["/opt/venv/bin/vllm", "serve", {{ .url | quote }}, "--host", "0.0.0.0", "--port", "8000"]
          env:
            - {name: LMCACHE_LOCAL_CPU, value: "True"}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
        {{- if .adapters }}
        - name: sidecar
          image: lmcache/lmstack-sidecar:latest
        {{- end }}
      volumes:
{{- end }}
