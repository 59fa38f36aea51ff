# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: pcir
spec:
  jobLabel: app.kubernetes.io/name  # The rules know the server as job="pcir".
  selector:
    matchLabels: {app.kubernetes.io/name: pcir}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: pcir, key: monitor-key}
