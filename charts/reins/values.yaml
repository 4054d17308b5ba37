# docs/operating/kubernetes.md says how to install and upgrade.

image:
  repository: "" # required: where you have pushed the images that the Dockerfile builds
  tag: "" # the build for a CPU. Default: the chart's appVersion
  gpuTag: "" # the build with TORCH=cuda, for engines that have a GPU. Default: the tag, followed by -cuda
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

# You make these Secrets before you install. The chart only reads them, so no upgrade can change them.
secrets:
  databaseUrl: {name: reins, key: DATABASE_URL}
  redisUrl: {name: reins, key: REDIS_URL}
  secretKey: {name: reins, key: REINS_SECRET_KEY}

# Each entry gets a Deployment of engines. Its key is the name that clients call, and may have any characters.
# An entry that needs no options is written `NAME: {}`.
models: {}
#  Qwen/Qwen3-8B:
#    aliases: [default]
#    fallbacks: [hosted] # other models of this list
#    loras: {support: /adapters/support} # folders that `volumeMounts` provide
#    flags: {quantize: fp8, max_model_len: 32768} # the flags of `reins engine`, written with underscores
#    storage: {size: 50Gi} # or any other key of `engines`, for this model alone
#  embeddings:
#    model: sentence-transformers/all-MiniLM-L6-v2 # default: the key
#    gpu: false # default: true, unless it has an upstream
#  hosted:
#    flags: {upstream: "https://api.example.com/v1", upstream_api: chat, upstream_model: large-2}
#    upstreamKey: {name: provider, key: api-key} # a Secret, which only this model's engines get
#  hosted-spare: # Entries that serve one name share its queue.
#    flags: {served_model_name: hosted, upstream: "https://example.org/v1", upstream_api: chat, upstream_rank: 1}

# With true, no pod runs, and nothing is migrated. An upgrade that migrates the database needs this first.
stopped: false

# Settings for every pod. A value is a text, a number or a `valueFrom`, as in
#   HF_TOKEN: {secretKeyRef: {name: hub, key: token}}
# Put those that only web processes read under `web.env`, so that changing them restarts no engine.
env: {}
envFrom: []
volumes: [] # for every pod, such as the database's certificate authority
volumeMounts: []

web:
  replicas: 2 # each uses one core, and up to 39 database connections. null leaves the number to your autoscaler
  preStopSeconds: 10 # a stopping pod still takes calls for this long, while load balancers learn that it is leaving
  drainSeconds: 60 # and then its open calls have this long to finish
  # Whether a proxy does TLS. Reins then redirects every call that lacks `X-Forwarded-Proto: https`, even from inside
  # the cluster. Default: whether the Ingress has a `tlsSecret`.
  https: null
  # With this list or an Ingress, Reins answers only to these, the Ingress's host, the Service's names and localhost.
  allowedHosts: []
  trustedProxies: [] # the networks of the ingress controller's pods, whose X-Forwarded-For the sign-in throttle believes
  maxUnavailable: 1 # of the disruption budget; null makes none
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # These keys work under `engines`, `gpuEngines`, `migration` and each model too.
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # default: replicas prefer different nodes
  priorityClassName: ""
  runtimeClassName: ""

# The defaults of every model. Tables are merged with the model's own, and lists are replaced.
engines:
  replicas: 1
  # Requests that outlast this continue on the next engine, except those to a chat upstream, which fail.
  drainSeconds: 120
  maxUnavailable: 1 # of the disruption budget, which a model has if it has several replicas; null makes none
  # Default: a new engine is ready before an old one stops. With a GPU or `storage`, the old one stops first. If you
  # have a spare GPU, set {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}.
  strategy: {}
  progressDeadlineSeconds: 3600 # a rollout that takes longer is reported as failed, but the model goes on loading
  # /data has downloaded models, compiled kernels, and copies of adapters and of new weights. It lasts as long as its
  # pod, unless a `size` gives the model a volume, which serves one replica and is deleted with the model.
  storage: {size: "", className: ""}
  modelCacheClaim: "" # an existing ReadWriteMany claim, in which engines share their downloads
  resources: # An engine on a CPU sizes its threads and its KV cache by the limits, so set those for it.
    requests: {cpu: 500m, memory: 1Gi}

# These come between `engines` and the model's own values, if it has a GPU.
gpuEngines:
  gpuResource: nvidia.com/gpu # each engine gets one
  drainSeconds: 20 # short, since the next engine may be waiting for this one's GPU
  env:
    NVIDIA_DRIVER_CAPABILITIES: compute,utility
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: "2", memory: 8Gi}

migration:
  waitSeconds: 150 # for pods that are still draining. Keep it below Helm's --timeout
  resources:
    requests: {cpu: 100m, memory: 256Mi}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  path: / # with /llm, every link carries that prefix. The controller need not strip it
  tlsSecret: ""
  # Any controller must pass each event on at once, allow websockets and long silences, leave the limit on bodies to
  # Reins, and close its connection when the client does. These say so to ingress-nginx.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "86400"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "86400"

fullnameOverride: ""
listenAddress: 0.0.0.0 # "::" if pods have IPv6 addresses
serviceAccountName: "" # an existing one. Reins never calls Kubernetes, so no token is mounted

# These meet the Pod Security Standard `restricted`. 10001 is the image's user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
