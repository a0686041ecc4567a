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

  offbeat:
    build: .
    depends_on:
      kafka: { condition: service_healthy }
    ports: ["127.0.0.1:8750:8750"]
    environment:
      OFFBEAT_KAFKA__BOOTSTRAP: kafka:19092
      OFFBEAT_HTTP__HOST: 0.0.0.0
      OFFBEAT_HTTP__TOKEN: # passed through from the shell; without it /api is refused and /metrics still works
    volumes: ["./deploy/offbeat.toml:/etc/offbeat.toml:ro"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  kafka:
