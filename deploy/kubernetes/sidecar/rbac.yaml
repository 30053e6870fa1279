# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: oomwatch
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oomwatch
rules:
- apiGroups:
  - ""
  resources:
  - pods
  - pods/log
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oomwatch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: oomwatch
subjects:
- kind: ServiceAccount
  name: oomwatch
