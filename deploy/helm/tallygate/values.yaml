# Build it from deploy/Dockerfile, and push it to a registry of your own.
image:
  repository: tallygate
  # Empty for the chart's appVersion.
  tag: ""
  pullSecrets: []

# A Secret that you make. It has TALLYGATE_DATABASE_URL, TALLYGATE_REDIS_URL, TALLYGATE_METRICS_TOKEN,
# and each variable that the config names.
existingSecret: tallygate

replicas: 2
# Processes in a pod. Each can use one core.
workers: 1

# tallygate.yaml. Pods read it again when it changes, with no restart.
config:
  models: {local: "off"}
# Files beside it, by name: --set-file 'files.policy\.yaml=policy.yaml'
files: {}
# More environment variables, by name, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

drain:
  # How long a stopping pod goes on taking calls, while load balancers learn that it is leaving.
  delaySeconds: 5
  # How long its calls then have to finish. It sets timeouts.shutdown.
  seconds: 60

# Each pod has its own, which outlives the pod and the release.
journal:
  size: 10Gi
  storageClassName: ""

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 1Gi}

service:
  type: ClusterIP
  port: 4000

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# Name one to give pods a cloud identity, for Bedrock or Vertex AI.
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
