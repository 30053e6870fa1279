# After `sidecar` and `monitoring`: guards oomwatch with the key `token` of the Secret `oomwatch-token`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    patch: |-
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
                  - {name: OOMWATCH_TOKEN_FILE, value: /etc/oomwatch/token}
                volumeMounts:
                  - {name: oomwatch-token, mountPath: /etc/oomwatch, readOnly: true}
            volumes:
              # Optional, so that a missing Secret stops oomwatch from serving, but not vLLM from starting.
              - name: oomwatch-token
                secret: {secretName: oomwatch-token, optional: true}
  - target: {kind: PodMonitor, name: oomwatch}
    patch: |-
      - op: add
        path: /spec/podMetricsEndpoints/0/authorization
        value:
          credentials: {name: oomwatch-token, key: token}
