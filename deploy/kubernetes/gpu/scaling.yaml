# The CPU says little of a GPU's load. This needs an adapter that offers Prometheus's metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pcir
spec:
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: pcir_queue_patches}
        target: {type: AverageValue, averageValue: "512"}
