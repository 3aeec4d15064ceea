apiVersion: v1
kind: Service
metadata:
  name: {{ include "tallygate.name" . }}
  labels: {{- include "tallygate.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tallygate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# It lists pods that are not ready too, since theirs are the metrics that matter.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tallygate.name" . }}-pods
  labels: {{- include "tallygate.selector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tallygate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 4000, targetPort: http}
