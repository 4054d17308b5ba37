{{- $web := .Values.web }}
{{- $ingress := .Values.ingress }}
{{- $service := include "reins.fullname" . }}
{{- $name := print $service "-web" }}

{{- $env := dict }}
{{- if include "reins.https" . }}{{ $_ := set $env "REINS_HTTPS" "1" }}{{ end }}
{{- with $web.trustedProxies }}{{ $_ := set $env "REINS_TRUSTED_PROXIES" (join "," .) }}{{ end }}
{{- with include "reins.pathPrefix" . }}{{ $_ := set $env "REINS_PATH_PREFIX" . }}{{ end }}
{{- /* The kubelet asks by the pod's address, which need not be listed: the health checks answer under any name. */}}
{{- with concat ($web.allowedHosts | default list) ($ingress.enabled | ternary (list $ingress.host) list) }}
  {{- $inside := print $service "." $.Release.Namespace }}
  {{- $hosts := concat . (list $service $inside (print $inside ".svc") (print $inside ".svc.cluster.local") "localhost" "127.0.0.1") }}
  {{- $_ := set $env "REINS_ALLOWED_HOSTS" (join "," $hosts) }}
{{- end }}
{{- $args := list "web" (print "--host=" .Values.listenAddress) "--port=8000" }}
{{- $pod := dict "root" . "component" "web" "name" $name "own" $web "args" $args "env" $env -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "reins.labels" $pod | nindent 4 }}
spec:
  {{- if or .Values.stopped (not (kindIs "invalid" $web.replicas)) }}
  replicas: {{ .Values.stopped | ternary 0 (int $web.replicas) }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "reins.selector" $pod | nindent 6 }}
  template:
    {{- include "reins.pod" $pod | nindent 4 }}
          {{- /* /health fails while no engine is ready, when the console, aborts and clear errors are needed most. */}}
          {{- include "reins.probes" "/health/live" | nindent 10 }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int $web.preStopSeconds | quote }}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "reins.labels" $pod | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "reins.selector" $pod | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
{{- include "reins.disruptionBudget" $pod }}
