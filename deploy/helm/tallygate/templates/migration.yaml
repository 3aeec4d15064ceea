apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tallygate.name" . }}-migrate
  labels: {{- include "tallygate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "tallygate.labels" . | nindent 8 }}
    spec:
      {{- include "tallygate.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "tallygate.container" . | nindent 10 }}
          args: [db, upgrade]
