# Generated from oomwatch/manifests/sidecar.py by `python deploy/write_components.py`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        oomwatch: sidecar
      annotations:
        oomwatch-container: vllm
    spec:
      shareProcessNamespace: true
      serviceAccount: oomwatch
      initContainers:
      - name: oomwatch
        image: oomwatch:local
        restartPolicy: Always
        command:
        - sh
        - "-c"
        - |
          trap 'kill $! 2>/dev/null; wait; exit 0' TERM
          while true; do
            oomwatch watch 2>&1 & wait $!
            sleep 5 & wait $!
          done
        envFrom:
        - configMapRef:
            name: oomwatch-defaults
        - configMapRef:
            name: oomwatch
            optional: true
        - secretRef:
            name: oomwatch
            optional: true
        env:
        - name: OOMWATCH_POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: OOMWATCH_KUBERNETES_CONTAINER
          valueFrom:
            fieldRef:
              fieldPath: "metadata.annotations['oomwatch-container']"
        - name: NVIDIA_VISIBLE_DEVICES
          value: all
        - name: NVIDIA_DRIVER_CAPABILITIES
          value: utility
        - name: OOMWATCH_NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: OOMWATCH_POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        ports:
        - name: oomwatch
          containerPort: 9877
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
        - name: oomwatch-data
          mountPath: /var/lib/oomwatch
        - name: oomwatch-account
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      volumes:
      - name: oomwatch-data
        emptyDir: {}
      - name: oomwatch-account
        projected:
          sources:
          - serviceAccountToken:
              path: token
              expirationSeconds: 3600
          - configMap:
              name: kube-root-ca.crt
              items:
              - key: ca.crt
                path: ca.crt
          - downwardAPI:
              items:
              - path: namespace
                fieldRef:
                  fieldPath: metadata.namespace
