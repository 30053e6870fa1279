# After `sidecar`: runs oomwatch as root, as vLLM's image does, so that it may read all of vLLM's /proc.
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
                securityContext:
                  runAsNonRoot: false
                  runAsUser: 0
                  runAsGroup: 0
                  # The kernel refuses a reader that lacks any capability of the process it reads.
                  capabilities: null
