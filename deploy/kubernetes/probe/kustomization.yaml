# After `sidecar`: loads the probe into vLLM, which is taken to be the first container. Its image stays the same.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  # A merge finds a container only by its name, so vLLM's has a known one until the last patch.
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    patch: |-
      - {op: move, from: /spec/template/spec/containers/0/name, path: /spec/template/metadata/annotations/own-name}
      - {op: add, path: /spec/template/spec/containers/0/name, value: first-container}
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    path: probe.yaml
  # The merge has put PYTHONPATH first. If the pod gave it a value, the test stops the build, and its path says why.
  # Kubernetes replaces $(PYTHONPATH) with the value from envFrom. Without one the text stays, and Python skips it.
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    patch: |-
      - {op: move, from: /spec/template/spec/containers/0/env/0, path: /set-your-PYTHONPATH-with-envFrom-instead-of-env}
      - {op: test, path: /set-your-PYTHONPATH-with-envFrom-instead-of-env, value: {name: PYTHONPATH}}
      - {op: remove, path: /set-your-PYTHONPATH-with-envFrom-instead-of-env}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PYTHONPATH, value: "/opt/oomwatch-probe:$(PYTHONPATH)"}
      - {op: move, from: /spec/template/metadata/annotations/own-name, path: /spec/template/spec/containers/0/name}
