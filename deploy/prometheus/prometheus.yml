global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: pcir  # The rules and the dashboard know the server by this name.
    authorization:
      credentials_file: /run/secrets/monitor_key
    static_configs:
      - targets: ["pcir:3000"]
