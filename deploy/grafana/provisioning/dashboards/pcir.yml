apiVersion: 1
providers:
  - name: pcir
    type: file
    options:
      path: /etc/grafana/dashboards
