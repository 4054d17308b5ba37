{{- /*
No process may run on another release's schema. So if there is something to migrate and a process still runs, this job
fails, and Helm then changes nothing. It also refuses a database that a later release has migrated.
*/}}
{{- if not .Values.stopped }}
{{- $args := list "upgrade" (printf "--wait=%ds" (int .Values.migration.waitSeconds)) }}
{{- $pod := dict "root" . "component" "migration" "own" .Values.migration "args" $args "env" dict -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "reins.fullname" . }}-migrate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "reins.labels" $pod | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    {{- include "reins.pod" $pod | nindent 4 }}
{{- end }}
