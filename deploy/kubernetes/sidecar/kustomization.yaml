# Adds oomwatch to the Deployments of the kustomization that includes it, and to no other kind of object.
# For StatefulSets, Jobs, LeaderWorkerSets, KServe and Ray, or for a Helm chart, use `oomwatch inject`.
#
# Kustomize can't read a command or an image. So a Deployment is taken to run vLLM in its first container, unless it is
# labelled oomwatch=skip or its containers have the names below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - rbac.yaml

# Empty, for an overlay to merge into.
configMapGenerator:
  - name: oomwatch-defaults

patches:
  # A patch can select only by metadata, so the pod's facts go there for a moment. The annotation `oomwatch` stays:
  # the other components select by it.
  - target: {kind: Deployment, labelSelector: oomwatch!=skip}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any, annotations: {oomwatch: sidecar}}
      spec: {template: {metadata: {labels: {}}}}
  - target: {kind: Deployment, labelSelector: oomwatch!=skip}
    patch: |-
      - {op: copy, from: /spec/template/spec/containers/0/name, path: /metadata/annotations/oomwatch-first}
      - {op: copy, from: /spec/template/spec/containers/-1/name, path: /metadata/annotations/oomwatch-last}
      - {op: copy, from: /spec/template/spec/hostPID, path: /metadata/annotations/oomwatch-host-pid}
      - {op: copy, from: /spec/template/metadata/labels/oomwatch, path: /metadata/annotations/oomwatch-label}
  # What often stands beside vLLM. The label oomwatch=sidecar overrides this.
  - target:
      kind: Deployment
      labelSelector: oomwatch notin (skip, sidecar)
      annotationSelector: >-
        oomwatch-first in (router, router-container, vllm-router, lmcache-server, cache-server, epp, litellm,
          open-webui, nginx, envoy, haproxy, redis, postgres, prometheus, grafana),
        oomwatch-last in (router, router-container, vllm-router, lmcache-server, cache-server, epp, litellm,
          open-webui, nginx, envoy, haproxy, redis, postgres, prometheus, grafana)
    patch: &leave-out |-
      - {op: remove, path: /metadata/annotations/oomwatch}
  # The pod opts out, or `oomwatch inject` has been here.
  - target: {kind: Deployment, annotationSelector: "oomwatch, oomwatch-label in (skip, sidecar)"}
    patch: *leave-out

  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    path: sidecar.yaml
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    patch: |-
      - op: copy
        from: /spec/template/spec/containers/0/name
        path: /spec/template/metadata/annotations/oomwatch-container
  # With hostPID the sidecar already sees vLLM, and Kubernetes refuses the two together.
  - target: {kind: Deployment, annotationSelector: "oomwatch=sidecar, oomwatch-host-pid=true"}
    patch: |-
      - {op: remove, path: /spec/template/spec/shareProcessNamespace}

  - target: {kind: Deployment, labelSelector: oomwatch!=skip}
    patch: |-
      - {op: remove, path: /metadata/annotations/oomwatch-first}
      - {op: remove, path: /metadata/annotations/oomwatch-last}
      - {op: remove, path: /metadata/annotations/oomwatch-host-pid}
      - {op: remove, path: /metadata/annotations/oomwatch-label}

configurations:
  - name-references.yaml
