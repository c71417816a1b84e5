# Choose the gpu or the cpu profile, and add monitoring to either.
name: endturn

x-server: &server
  environment:
    ENDTURN_API_KEY: ${ENDTURN_API_KEY:?choose a key for the server}
    # These two are passed on only when they are set.
    ENDTURN_MODEL:
    HF_TOKEN:
  ports: ["127.0.0.1:8000:8000"]
  networks:
    default:
      aliases: [endturn]
  # An init process collects the engine's orphans.
  init: true
  # --shutdown-timeout, and time to close the engine.
  stop_grace_period: 35s
  restart: unless-stopped

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: ..
    volumes: ["cache:/home/vllm/.cache"]
    # vLLM's processes talk through shared memory.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
      args:
        TORCH_INDEX_URL:
    volumes: ["cache:/home/endturn/.cache"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    secrets:
      - source: api_key
        target: /etc/prometheus/api_key
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/endturn.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/endturn.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/endturn.json:ro
    environment:
      # Read-only, with no login, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/endturn.json
      # No calls home.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  api_key:
    environment: ENDTURN_API_KEY

volumes:
  cache:
  prometheus:
