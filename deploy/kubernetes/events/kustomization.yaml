# After `sidecar`: lets oomwatch put each verdict on its pod as a Kubernetes Event.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target: {kind: Deployment, annotationSelector: oomwatch=sidecar}
    path: variable.yaml
  - target: {kind: Role, name: oomwatch}
    path: rule.yaml
