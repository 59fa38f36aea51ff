# Every replica mounts both, so they need a storage class with ReadWriteMany, such as NFS or CephFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pcir-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pcir-jobs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
