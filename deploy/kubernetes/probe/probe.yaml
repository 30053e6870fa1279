# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
      - name: oomwatch-probe
        image: oomwatch:local
        command:
        - sh
        - "-c"
        - "oomwatch install-probe /opt/oomwatch-probe || true"
        resources:
          requests:
            cpu: "250m"
            memory: "256Mi"
          limits:
            cpu: "250m"
            memory: "256Mi"
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: oomwatch-probe
          mountPath: /opt/oomwatch-probe
      - name: oomwatch
        env:
        - name: OOMWATCH_PROBE_SOCKET
          value: /run/oomwatch/probe.sock
        volumeMounts:
        - name: oomwatch-socket
          mountPath: /run/oomwatch
      containers:
      - name: first-container
        env:
        - name: PYTHONPATH
        - name: OOMWATCH_PROBE_SOCKET
          value: /run/oomwatch/probe.sock
        volumeMounts:
        - name: oomwatch-probe
          mountPath: /opt/oomwatch-probe
          readOnly: true
        - name: oomwatch-socket
          mountPath: /run/oomwatch
          readOnly: true
      volumes:
      - name: oomwatch-probe
        emptyDir: {}
      - name: oomwatch-socket
        emptyDir: {}
