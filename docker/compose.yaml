# Choose one profile of gpu, cpu, gpu-replicas and cpu-replicas, and add monitoring to any.
name: endturn

x-environment: &environment
  ENDTURN_API_KEY: ${ENDTURN_API_KEY:?choose a key for the server}
  # These two are passed on only when they are set.
  ENDTURN_MODEL:
  HF_TOKEN:

x-server: &server
  # An init process collects the engine's orphans.
  init: true
  # --shutdown-timeout, and time to close the engine.
  stop_grace_period: 35s
  restart: unless-stopped

x-gpu: &gpu
  <<: *server
  build:
    context: ..
  volumes: ["cache:/home/vllm/.cache", "state:/var/lib/endturn"]
  # vLLM's processes talk through shared memory.
  shm_size: 8gb

x-cpu: &cpu
  <<: *server
  build:
    context: ..
    dockerfile: docker/Dockerfile.cpu
    args:
      TORCH_INDEX_URL:
  volumes: ["cache:/home/endturn/.cache", "state:/var/lib/endturn"]

x-alone: &alone
  environment:
    <<: *environment
    ENDTURN_STATE_DIR: /var/lib/endturn
  ports: ["127.0.0.1:8000:8000"]
  networks: {default: {aliases: [endturn]}}

x-replica: &replica
  environment:
    <<: *environment
    ENDTURN_STORE: postgresql://endturn@postgres/endturn
    PGPASSWORD: ${POSTGRES_PASSWORD:-}
  depends_on:
    postgres: {condition: service_healthy}

services:
  gpu:
    <<: [*gpu, *alone]
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  cpu:
    <<: [*cpu, *alone]
    profiles: [cpu]

  gpu-1:
    <<: [*gpu, *replica]
    profiles: [gpu-replicas]
    networks: {default: {aliases: [endturn, replica-1]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  gpu-2:
    <<: [*gpu, *replica]
    profiles: [gpu-replicas]
    networks: {default: {aliases: [endturn, replica-2]}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  cpu-1:
    <<: [*cpu, *replica]
    profiles: [cpu-replicas]
    networks: {default: {aliases: [endturn, replica-1]}}

  cpu-2:
    <<: [*cpu, *replica]
    profiles: [cpu-replicas]
    networks: {default: {aliases: [endturn, replica-2]}}

  router:
    profiles: [gpu-replicas, cpu-replicas]
    image: nginx:1.31
    ports: ["127.0.0.1:8000:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    configs:
      - source: replicas
        target: /etc/nginx/replicas.conf
    stop_grace_period: 35s
    restart: unless-stopped

  postgres:
    profiles: [gpu-replicas, cpu-replicas]
    image: postgres:18
    environment:
      POSTGRES_USER: endturn
      # The image refuses to make a database without one. Requiring it here would require it of
      # every profile.
      POSTGRES_PASSWORD:
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # While the database is being made, only its Unix socket answers.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, endturn]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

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

configs:
  # This is replicas.conf with names that are looked up again, because a new container may have
  # a new address.
  replicas:
    content: |
      resolver 127.0.0.11 valid=2s;
      server replica-1:8000 resolve max_fails=0 max_conns=256;
      server replica-2:8000 resolve max_fails=0 max_conns=256;
      server replica-1:8000 resolve max_fails=0 backup;
      server replica-2:8000 resolve max_fails=0 backup;

secrets:
  api_key:
    environment: ENDTURN_API_KEY

volumes:
  cache:
  state:
  postgres:
  prometheus:
