# A VisionService as the first release stored it. Every later release must open it unchanged.
apiVersion: chiasm.dev/v1
kind: VisionService
metadata:
  name: stored
spec:
  model: /models/qwen
  revision: "1234e56"
  image: registry.example/chiasm:0.1.0
  imagePullPolicy: Always
  imagePullSecrets: [{name: registry}]
  settings:
    dtype: bfloat16
    maxModelLen: 8192
    hfOverrides: {text_config: {rope_theta: 1000000}}
    servedModelName: "no: #comment 你好"
    maxRequestBytes: 100000000
    grpcMaxConnectionAge: 100
    slowClientTimeout: 30.5
    maxOpenRequests: 100
    maxOpenBytes: 8589934592
    maxWaitingPixels: 500000000
    maxWaitingTokens: 500000
    routing: round-robin
    scaleUpDelay: 1
    scaleDownDelay: 60
    targetBacklogSeconds: 10
    targetQueuedTokens: 4096
    stallTimeout: 100
    replicaWaitTimeout: 900
    shutdownGrace: 90
    maxNumSeqs: 32
    maxNumBatchedTokens: 2048
    kvCacheMemoryBytes: 17179869184
    enablePrefixCaching: false
    embeddingWindowBytes: 100000000
    enforceEager: true
    encoderCacheBytes: 0
    encoderBatchPatches: 4096
    mmProcessorKwargs: {max_pixels: 1003520}
    limitMmPerPrompt: {image: 8, video: 0}
    maxImagePixels: 50000000
    maxVideoFrames: 64
    maxPdfPages: 32
    maxMediaBytes: 50000000
    allowedMediaDomains: [media.example]
    allowedLocalMediaPath: /models/media
    mediaFetchTimeout: 5
    mediaDecodeTimeout: 10
  head:
    resources: {requests: {cpu: 500m, memory: 2Gi}}
    sharedMemory: 512Mi
  router:
    replicas: {min: 3, max: 6}
    placement:
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
  encoder:
    mode: disaggregated
    accelerator: gaudi
    replicas: {min: 0, max: 8}
  language:
    accelerator: nvidia
    tensorParallelSize: 4
    replicas: {min: 2}
    sharedMemory: 8589934592
    resources:
      requests: {cpu: 16, memory: 64Gi}
      limits: {memory: 128Gi}
    placement:
      nodeSelector: {pool: large}
      tolerations: [{key: spot, operator: Exists}]
      priorityClassName: system-cluster-critical
      runtimeClassName: nvidia
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: zone, operator: In, values: [a]}]
  modelCache: {claimName: cache}
  hubToken: {name: hub, key: token}
  apiKey: {name: api, key: key}
  tls: {secretName: certificate}
  redis:
    address: redis:6379
    username: ray
    password: {name: redis, key: password}
  service:
    type: LoadBalancer
    grpcPort: 443
    httpPort: 8443
    annotations: {example.com/internal: "true"}
  networkPolicy:
    clients: [{namespaceSelector: {matchLabels: {team: search}}}]
    kuberay: [{ipBlock: {cidr: 192.0.2.0/24}}]
  env:
    - {name: HF_HUB_OFFLINE, value: "1"}
    - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
  podLabels: {team: search}
  podAnnotations: {example.com/restarted: "2026-01-01"}
