{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "reins.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "reins.labels" (dict "root" . "component" "web") | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ required "An Ingress needs ingress.host." $ingress.host | quote }}
      http:
        paths:
          - path: {{ quote $ingress.path }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "reins.fullname" . }}
                port: {name: http}
{{- end }}
