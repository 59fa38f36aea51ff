apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pcir
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pcir}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600  # Slides come in bursts.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pcir
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pcir}
