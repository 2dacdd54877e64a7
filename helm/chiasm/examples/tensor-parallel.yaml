# Four 80 GB GPUs to a language replica, and encoders on a GPU each, with the CUDA image.
# The Secrets and the claim are yours to create.
models:
  large:
    model: Qwen/Qwen2.5-VL-72B-Instruct
    settings:
      maxModelLen: 32768
      shutdownGrace: 120
    language:
      accelerator: nvidia
      tensorParallelSize: 4
      replicas: {min: 1, max: 4}
      sharedMemory: 16Gi
      resources:
        requests: {cpu: 16, memory: 128Gi}
      placement:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    encoder:
      accelerator: nvidia
      replicas: {min: 1, max: 8}
    modelCache: {claimName: models}
    hubToken: {name: hub, key: token}
    apiKey: {name: chiasm-api, key: key}
    tls: {secretName: chiasm-tls, caKey: ca.crt}
    redis:
      address: redis:6379
      password: {name: redis, key: password}
