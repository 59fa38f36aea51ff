# pcir, Prometheus and Grafana on one machine. See docs/deployment.md.

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # Which rotates its files, unlike the default.

services:
  pcir:
    <<: *confined
    build:
      context: ..
      target: cpu
    image: pcir:cpu
    init: true
    read_only: true
    environment:
      PCIR_API_KEY_FILE: /run/secrets/api_keys
      PCIR_WORKERS: "1"  # Each takes its own memory, so raise mem_limit with it.
    secrets: [api_keys]
    volumes:
      # The bundle's parent, since a mount of the bundle itself would not see it replaced.
      - "${PCIR_MODELS:?set it to the folder that holds the bundle named current}:/models:ro"
      - pcir:/var/lib/pcir
      - /tmp  # A tmpfs would count against mem_limit.
    ports: ["127.0.0.1:3000:3000"]
    mem_limit: 2g
    stop_grace_period: 130s  # The server drains for up to 120 s.

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    secrets: [monitor_key]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    # No port is published: it has no login, and holds what the key guards at /metrics.

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pcir.json
      # Each of these would call an outside host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    secrets: [grafana_password]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3001:3000"]

secrets:
  api_keys:
    file: ./secrets/api_keys
  monitor_key:
    file: ./secrets/monitor_key
  grafana_password:
    file: ./secrets/grafana_password

volumes:
  pcir:
  prometheus:
  grafana:
