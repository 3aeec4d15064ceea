apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tallygate.selector" . | nindent 6 }}
