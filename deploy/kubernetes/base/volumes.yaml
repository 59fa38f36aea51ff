# Every replica mounts both, so they need a storage class with ReadWriteMany, such as NFS or CephFS.
# Most such classes ignore fsGroup: run prepare-jobs-volume.yaml once if user 10001 cannot write.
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
