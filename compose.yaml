name: offbeat

services:
  kafka:
    image: apache/kafka:4.1.1
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-broker-api-versions.sh", "--bootstrap-server", "kafka:19092"]
      interval: 10s
      retries: 12
    restart: unless-stopped

  offbeat: &worker
    build: .
    command: [run, -c, /etc/offbeat.toml]
    depends_on:
      kafka: { condition: service_healthy }
    # A port for each of up to four workers. Any one shows them all.
    ports: ["127.0.0.1:8750-8753:8750"]
    environment: &settings
      OFFBEAT_KAFKA__BOOTSTRAP: kafka:19092
      OFFBEAT_HTTP__HOST: 0.0.0.0
      OFFBEAT_HTTP__TOKEN: # from the shell or .env; without it the page and /api are refused, and /metrics still works
    volumes: &config ["./deploy/ward.toml:/etc/offbeat.toml:ro"]
    stop_grace_period: 30s
    restart: unless-stopped

  offbeat-gpu:
    <<: *worker
    profiles: [gpu]
    ports: ["127.0.0.1:8754:8750"]
    environment:
      <<: *settings
      OFFBEAT_MODEL__DEVICE: cuda
    networks:
      default: { aliases: [offbeat] } # so that Prometheus finds it
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  feed:
    build: .
    command: [feed, -c, /etc/offbeat.toml]
    depends_on:
      kafka: { condition: service_healthy }
    environment:
      OFFBEAT_KAFKA__BOOTSTRAP: kafka:19092
    volumes: *config
    healthcheck: { disable: true }
    init: true
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # No account exists. Anyone on this host may view the dashboards, which show no entity.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/operations.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  kafka:
  prometheus:
  grafana:
