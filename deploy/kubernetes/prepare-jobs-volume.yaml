# Gives a new jobs volume to the server's user. It is apart from the Deployment, which never runs
# as root. A share that squashes root needs the same chown on the file server instead.
apiVersion: batch/v1
kind: Job
metadata:
  name: pcir-prepare-jobs-volume
spec:
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: chown
          image: pcir:cpu
          command: [chown, "10001:10001", /jobs]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: jobs, mountPath: /jobs}
      volumes:
        - name: jobs
          persistentVolumeClaim: {claimName: pcir-jobs}
