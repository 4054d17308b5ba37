{{- range $key, $model := include "reins.models" . | mustFromJson }}
{{- $id := include "reins.engineId" $key }}
{{- $name := print (include "reins.fullname" $) "-engine-" $id }}

{{- $flags := merge (dict "model" ($model.model | default $key) "served_model_name" $model.name) $model.flags }}
{{- /* `auto` would stop a CPU engine on a node that has a GPU, since its pod is not given that. */}}
{{- if not $flags.upstream }}{{ $_ := set $flags "device" ($model.gpu | ternary "cuda" "cpu") }}{{ end }}
{{- $args := list "engine" (print "--health-host=" $.Values.listenAddress) "--health-port=8000" }}
{{- range $flag, $value := $flags }}
  {{- $args = append $args (print "--" (replace "_" "-" $flag) "=" (include "reins.text" $value)) }}
{{- end }}
{{- range $model.aliases }}{{ $args = append $args (print "--alias=" .) }}{{ end }}
{{- range $model.fallbacks }}{{ $args = append $args (print "--fallback=" .) }}{{ end }}
{{- range $adapter, $path := $model.loras }}{{ $args = append $args (print "--lora=" $adapter "=" $path) }}{{ end }}

{{- $env := dict }}
{{- with $model.upstreamKey }}{{ $_ := set $env "REINS_UPSTREAM_KEY" (dict "secretKeyRef" .) }}{{ end }}
{{- if $model.gpu }}{{ $_ := merge $model (dict "resources" (dict "limits" (dict $model.gpuResource 1))) }}{{ end }}
{{- $pod := dict "root" $ "component" "engine" "id" $id "name" $name "own" $model "args" $args "env" $env "gpu" $model.gpu }}
{{- $isSingle := le (int $model.replicas) 1 }}
{{- if $model.storage.size }}
{{- $_ := set $pod "dataClaim" $name }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "reins.labels" $pod | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $model.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $model.storage.size }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "reins.labels" $pod | nindent 4 }}
  annotations:
    reins/model: {{ quote $model.name }}
spec:
  replicas: {{ $.Values.stopped | ternary 0 (int $model.replicas) }}
  progressDeadlineSeconds: {{ int $model.progressDeadlineSeconds }}
  strategy:
    {{- if $model.strategy }}
    {{- toYaml $model.strategy | nindent 4 }}
    {{- else if and $isSingle (or $model.gpu $model.storage.size) }}
    {{- /* A new pod would wait for ever for the GPU, or the volume, that the old one has. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ $model.gpu | ternary 0 1 }}, maxUnavailable: {{ $model.gpu | ternary 1 0 }}}
    {{- end }}
  selector:
    matchLabels: {{- include "reins.selector" $pod | nindent 6 }}
  template:
    {{- include "reins.pod" $pod | nindent 4 }}
          {{- /* Only readiness waits for the model, so no load is too long. An engine whose model hangs exits. */}}
          {{- include "reins.probes" "/health" | nindent 10 }}
{{- if not $isSingle }}
{{- include "reins.disruptionBudget" $pod }}
{{- end }}
{{- end }}
