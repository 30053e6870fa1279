# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
      - name: oomwatch
        env:
        - name: OOMWATCH_KUBERNETES_EVENTS
          value: "true"
