# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.
- op: add
  path: /rules/-
  value:
    apiGroups:
    - ""
    resources:
    - events
    verbs:
    - create
