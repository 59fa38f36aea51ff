apiVersion: apps/v1
kind: Deployment
metadata:
  name: pcir
spec:
  # No `replicas`: applying this again would undo the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: pcir}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pcir}
    spec:
      enableServiceLinks: false  # The Service would otherwise set PCIR_PORT to tcp://…
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140  # The pause below, and the server's 120 s of draining.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: pcir}
      containers:
        - name: pcir
          image: pcir:cpu
          ports:
            - {name: http, containerPort: 3000}
          env:
            - name: PCIR_API_KEYS
              valueFrom:
                secretKeyRef: {name: pcir, key: api-keys}
            - name: PCIR_STATE
              valueFrom:
                secretKeyRef: {name: pcir, key: state-url}
            - {name: PCIR_JOB_FOLDER, value: /jobs}
          resources:
            # The storage is for /tmp and the home folder. Copies of bundles go in /jobs.
            requests: {cpu: "2", memory: 1Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "2", memory: 2Gi}  # The server sizes its threads by the CPU limit.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:  # Patient, since the server starts a dead worker again by itself.
            httpGet: {path: /livez, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          lifecycle:
            preStop:  # Requests still arrive until every node has heard that the pod is going.
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: jobs, mountPath: /jobs}
            - {name: home, mountPath: /var/lib/pcir}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: pcir-models, readOnly: true}
        - name: jobs
          persistentVolumeClaim: {claimName: pcir-jobs}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
