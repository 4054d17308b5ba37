{{- define "reins.fullname" -}}
{{- $default := contains "reins" .Release.Name | ternary .Release.Name (print .Release.Name "-reins") -}}
{{- .Values.fullnameOverride | default $default | replace "." "-" | trunc 54 | trimAll "-" -}}
{{- end }}

{{/* A model's key as a part of a Kubernetes name. If it has to change, a hash keeps it apart from similar keys. */}}
{{- define "reins.engineId" -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (base . | lower) "-" | trunc 30 | trimAll "-" -}}
{{- eq $slug . | ternary $slug (print $slug "-" (sha256sum . | trunc 8) | trimPrefix "-") -}}
{{- end }}

{{/* This and the next take `root`, `component` and, for an engine, its `id`. */}}
{{- define "reins.selector" -}}
app.kubernetes.io/name: reins
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- with .id }}
reins/engine: {{ quote . }}
{{- end }}
{{- end }}

{{/* Pods have only the selector's labels, so that a new version of the chart does not itself restart them. */}}
{{- define "reins.labels" -}}
{{ include "reins.selector" . }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ print "reins-" .root.Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end }}

{{/* A value as a process should read it. Helm would print a large number as 1.6777216e+07. */}}
{{- define "reins.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end }}

{{/* Empty unless a proxy does TLS. */}}
{{- define "reins.https" -}}
{{- $byDefault := and .Values.ingress.enabled (not (empty .Values.ingress.tlsSecret)) -}}
{{- if kindIs "bool" .Values.web.https | ternary .Values.web.https $byDefault }}true{{ end -}}
{{- end }}

{{- define "reins.pathPrefix" -}}
{{- if .Values.ingress.enabled }}{{ trimSuffix "/" .Values.ingress.path }}{{ end -}}
{{- end }}
