apiVersion: v1
kind: Service
metadata:
  name: pcir
spec:
  selector: {app.kubernetes.io/name: pcir}
  ports:
    - {name: http, port: 3000, targetPort: http}
