# A small model on CPUs. The pods ask for 4 cores and 7.5 GiB in all, the autoscaler included.
models:
  trial:
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    settings:
      mmProcessorKwargs: {size: {longest_edge: 1024}}
    head:
      resources:
        requests: {cpu: 250m, memory: 2Gi}
    router:
      replicas: {min: 1}
      resources:
        requests: {cpu: 250m, memory: 1Gi}
    encoder:
      replicas: {min: 1, max: 2}
      resources:
        requests: {cpu: 2, memory: 2Gi}
        limits: {cpu: 2}
    language:
      replicas: {min: 1, max: 2}
      resources:
        requests: {cpu: 1, memory: 2Gi}
        limits: {cpu: 2}
