# No pod starts until the keys exist:  kubectl create secret generic lastword-keys --from-file=keys.toml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lastword
spec:
  selector:
    matchLabels: {app: lastword}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would wait for a spare GPU
  progressDeadlineSeconds: 2100
  template:
    metadata:
      labels: {app: lastword}
    spec:
      # The Service would otherwise set LASTWORD_PORT and LASTWORD_SERVICE_HOST, which lastword takes for bad settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70  # above the preStop pause and drain_timeout together
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: lastword}
      containers:
        - name: lastword
          image: registry.example.com/lastword:cuda
          env:
            - {name: LASTWORD_MODEL, value: "Qwen/Qwen3-8B-GGUF:Q4_K_M"}
            - {name: LASTWORD_NAME, value: chat}
            - {name: LASTWORD_GPUS, value: "0"}  # so that a missing GPU is an error, not a slow pod
            - {name: LASTWORD_KEYS_FILE, value: /etc/lastword/keys.toml}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          # The port opens once the model is downloaded and loaded.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # serve on until every node has stopped sending here
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/lastword, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: run, mountPath: /tmp}
      volumes:
        - {name: keys, secret: {secretName: lastword-keys}}
        - {name: cache, emptyDir: {}}
        - {name: run, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: lastword
spec:
  selector: {app: lastword}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lastword
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lastword}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lastword
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: lastword}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: lastword_queue_depth}  # from prometheus/adapter-values.yaml
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]  # a new pod needs minutes to help
    scaleDown:
      # An empty queue does not show how much room there is, so pods leave one at a time.
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
