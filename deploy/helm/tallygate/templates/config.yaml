{{- $drain := dict "timeouts" (dict "shutdown" .Values.drain.seconds) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
data:
  tallygate.yaml: {{ mergeOverwrite (deepCopy (.Values.config | default dict)) $drain | toYaml | quote }}
  {{- range $name, $text := .Values.files }}
  {{ $name | quote }}: {{ toJson $text }}
  {{- end }}
