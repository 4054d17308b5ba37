{{/*
The template of any pod, up to the last keys of its container, which the caller may add to. It takes:
  root, component, id  as "reins.selector" does
  own                  the values of `web`, of `migration`, or of a model
  args                 those of `reins`
  env                  the variables that the chart derives, which the values may override
  gpu, dataClaim       for an engine
*/}}
{{- define "reins.pod" -}}
{{- $values := .root.Values -}}
{{- $own := .own -}}
{{- $env := dict -}}
{{- range $name, $secret := dict "DATABASE_URL" "databaseUrl" "REDIS_URL" "redisUrl" "REINS_SECRET_KEY" "secretKey" -}}
  {{- $_ := set $env $name (dict "secretKeyRef" (get $values.secrets $secret)) -}}
{{- end -}}
{{- range $name, $value := .env }}{{ $_ := set $env $name $value }}{{ end -}}
{{- $instead := dict "DATABASE_URL" "secrets.databaseUrl" "REDIS_URL" "secrets.redisUrl" "REINS_SECRET_KEY" "secrets.secretKey" "REINS_DRAIN_SECONDS" "drainSeconds" "REINS_UPSTREAM_KEY" "a model's upstreamKey" -}}
{{- range list $values.env $own.env -}}
  {{- range $name, $value := . -}}
    {{- with get $instead $name }}{{ fail (printf "`env` cannot have %s. Set %s instead." $name .) }}{{ end -}}
    {{- if and (kindIs "map" $value) (or (hasKey $value "value") (hasKey $value "valueFrom")) -}}
      {{- fail (printf "`env`: write what %s has under `value` or `valueFrom` straight after its name." $name) -}}
    {{- end -}}
    {{- $_ := set $env $name $value -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $own "drainSeconds" }}{{ $_ := set $env "REINS_DRAIN_SECONDS" $own.drainSeconds }}{{ end -}}
{{- if regexMatch "[:@]" (base $values.image.repository) -}}
  {{- fail "image.repository cannot have a tag or a digest. Put that in image.tag and image.gpuTag." -}}
{{- end -}}
{{- $tag := $values.image.tag | default .root.Chart.AppVersion -}}
{{- if .gpu }}{{ $tag = $values.image.gpuTag | default (print $tag "-cuda") }}{{ end -}}
metadata:
  labels:
    {{- merge (include "reins.selector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- /* Otherwise a Service called reins would add REINS_PORT and the like, among Reins' own settings. */}}
  enableServiceLinks: false
  {{- /* As process 1, Reins would be immune to the signal with which it ends a stop that hangs. */}}
  shareProcessNamespace: true
  automountServiceAccountToken: false
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
  {{- with get $own $key }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- if eq .component "migration" }}
  restartPolicy: Never
  {{- else }}
  {{- /* After its drain, Reins takes at most 15 s to record what is left and to exit. */}}
  terminationGracePeriodSeconds: {{ add $own.preStopSeconds $own.drainSeconds 30 }}
  {{- if not $own.topologySpreadConstraints }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "reins.selector" . | nindent 10 }}
  {{- end }}
  {{- end }}
  {{- /* Pods share only PostgreSQL and Redis. An engine reaches its model through pipes, so /dev/shm may stay small. */}}
  volumes:
    - name: data
      {{- if .dataClaim }}
      persistentVolumeClaim: {claimName: {{ quote .dataClaim }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: tmp
      emptyDir: {}
    {{- with $own.modelCacheClaim }}
    - name: model-cache
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- with concat ($values.volumes | default list) ($own.volumes | default list) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ print $values.image.repository ":" $tag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- range .args }}
        - {{ replace "$" "$$" . | quote }} {{- /* Kubernetes would expand $(NAME). */}}
        {{- end }}
      env:
        {{- range $name, $value := $env }}
        {{- if kindIs "map" $value }}
        - {name: {{ quote $name }}, valueFrom: {{ toJson $value }}}
        {{- else if not (kindIs "invalid" $value) }}
        - {name: {{ quote $name }}, value: {{ include "reins.text" $value | quote }}}
        {{- end }}
        {{- end }}
      {{- with concat ($values.envFrom | default list) ($own.envFrom | default list) }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: tmp, mountPath: /tmp}
        {{- if $own.modelCacheClaim }}
        - {name: model-cache, mountPath: /data/huggingface}
        {{- end }}
        {{- with concat ($values.volumeMounts | default list) ($own.volumeMounts | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      resources: {{- toYaml $own.resources | nindent 8 }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The port and the probes of a container. It takes the path that says whether the pod is ready. */}}
{{- define "reins.probes" -}}
ports:
  - {name: http, containerPort: 8000}
startupProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ . }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{/* It takes what "reins.pod" does, and a `name`. */}}
{{- define "reins.disruptionBudget" -}}
{{- if not (kindIs "invalid" .own.maxUnavailable) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "reins.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "reins.selector" . | nindent 6 }}
{{- end }}
{{- end }}
