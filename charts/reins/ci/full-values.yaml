# Every kind of model, and every optional object. .ci/check_chart installs this, and runs its pods as processes.
image:
  repository: registry.example.com/reins
  pullSecrets: [registry]

env:
  REINS_MAX_FILES_BYTES: 21474836480

models:
  Qwen/Qwen3-8B:
    aliases: [default]
    fallbacks: [hosted]
    loras: {support: /adapters/support}
    flags: {max_model_len: 4096, kv_cache_tokens: 1048576}
    storage: {size: 50Gi, className: fast}
    volumes: [{name: adapters, persistentVolumeClaim: {claimName: adapters, readOnly: true}}]
    volumeMounts: [{name: adapters, mountPath: /adapters}]
  qwen/qwen3_8b:
    model: Qwen/Qwen3-8B-GGUF:Q4_K_M
    replicas: 2
    modelCacheClaim: models
    runtimeClassName: nvidia
    gpuResource: nvidia.com/mig-3g.40gb
  模型 $(HOME):
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    gpu: false
    resources:
      limits: {cpu: 4, memory: 8Gi}
  hosted:
    flags:
      upstream: https://api.example.com/v1
      upstream_api: chat
      extra_body: {provider: {order: [first, second]}}
    upstreamKey: {name: provider, key: api-key}
  hosted-spare:
    replicas: 0
    flags: {served_model_name: hosted, upstream: "https://api.example.org/v1", upstream_api: chat, upstream_rank: 1}

web:
  preStopSeconds: 1
  trustedProxies: [10.0.0.0/8]

migration:
  waitSeconds: 1

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  path: /llm
  tlsSecret: llm-tls
