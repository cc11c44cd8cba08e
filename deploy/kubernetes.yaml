# One pipeline on three pods. It needs a ConfigMap and a Secret, both named foldline: docs/cluster.md has the steps.
# The pipeline's `checkpoints` must be in a bucket, since the pods share no disk.

# The cluster's port has no authentication and no TLS, so only the cluster's own pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: foldline
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: foldline }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: foldline }
      ports: [{ protocol: TCP, port: 7400 }]
    # Status and metrics, which show no row and no event.
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ protocol: TCP, port: 9464 }]
---
apiVersion: v1
kind: Service
metadata:
  name: foldline
spec:
  clusterIP: None
  # No pod is ready until all have found one another by name.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: foldline }
  ports:
    - { name: cluster, port: 7400 }
    - { name: monitor, port: 9464 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: foldline
spec:
  serviceName: foldline
  # As many as --hosts has.
  replicas: 3
  podManagementPolicy: Parallel
  # Processes of two releases refuse one another, so delete all pods together after a change.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: foldline }
  template:
    metadata:
      labels: { app.kubernetes.io/name: foldline }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: foldline
          image: registry.example.com/foldline:0.1.0
          args:
            - run
            - /etc/foldline/pipeline.toml
            - --hosts=foldline-0.$(DOMAIN):7400,foldline-1.$(DOMAIN):7400,foldline-2.$(DOMAIN):7400
            - --process=$(POD_INDEX)
            - --workers=4
            - --data=/data
            - --listen=0.0.0.0:9464
            - --json
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            # A pod has its own full name in /etc/hosts, so it can listen on it before DNS knows it.
            - { name: DOMAIN, value: "foldline.$(NAMESPACE).svc.cluster.local" }
            - { name: TMPDIR, value: /data }
            # For configs/wallets.toml.
            - { name: LAKE, value: "s3://your-bucket" }
            - { name: BROKERS, value: "kafka:9092" }
            - { name: AWS_REGION, value: us-east-1 }
          envFrom:
            - secretRef: { name: foldline }
          ports:
            - { name: cluster, containerPort: 7400 }
            - { name: monitor, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /ready, port: monitor }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: monitor }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Without --memory, the budget is 85% of this limit.
          resources:
            requests: { cpu: 4, memory: 8Gi, ephemeral-storage: 20Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: pipeline, mountPath: /etc/foldline, readOnly: true }
            - { name: spill, mountPath: /data }
      volumes:
        - name: pipeline
          configMap: { name: foldline }
        # What does not fit in memory. A restart needs none of it.
        - name: spill
          emptyDir: {}
