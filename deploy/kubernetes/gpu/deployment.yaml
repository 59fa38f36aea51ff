apiVersion: apps/v1
kind: Deployment
metadata:
  name: pcir
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # There may be no spare GPU for one pod more.
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: pcir
          image: pcir:cuda
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: 1}
