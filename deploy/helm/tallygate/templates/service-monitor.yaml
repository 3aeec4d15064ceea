{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{ merge (include "tallygate.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  # So the job is "tallygate", as the alerts and the dashboard expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "tallygate.selector" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ .Values.existingSecret | quote }}, key: TALLYGATE_METRICS_TOKEN}
{{- end }}
