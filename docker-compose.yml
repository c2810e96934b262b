# Put POSTGRES_PASSWORD and WALBROOK_API_PASSWORD in .env first. See docs/deploying.md.
name: walbrook

x-walbrook: &walbrook
  build:
    context: .
    dockerfile: infra/Dockerfile
  init: true
  restart: unless-stopped

x-patience: &patience
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 120s

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=20GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    restart: unless-stopped
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://0.0.0.0:19092,OUTSIDE://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # With no replica, only the disk keeps what the slot has let go.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    healthcheck:
      <<: *patience
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]

  producer:
    <<: *walbrook
    command: [produce]
    environment:
      WALBROOK_SOURCE: postgresql://postgres@postgres:5432/shop
      PGPASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
      WALBROOK_TABLES: public.*
      WALBROOK_KAFKA: kafka:19092
      WALBROOK_LAKE: /lake
      WALBROOK_STATE: /state
      WALBROOK_LISTEN: 0.0.0.0:8083
      WALBROOK_API_HOSTS: producer
      WALBROOK_API_PASSWORD: ${WALBROOK_API_PASSWORD:?put it in .env}
    ports: ["127.0.0.1:8083:8083"]
    # Only `verify` reads the lake.
    volumes: ["producer:/state", "lake:/lake:ro"]
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as http; http.urlopen('http://127.0.0.1:8083/health')"]

  apply:
    <<: *walbrook
    command: [apply]
    environment:
      WALBROOK_KAFKA: kafka:19092
      WALBROOK_LAKE: /lake
      WALBROOK_STATE: /state
      WALBROOK_HEALTH_FILE: /state/alive
    volumes: ["apply:/state", "lake:/lake"]
    depends_on:
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, sh, -c, "find /state/alive -mmin -1 | grep -q ."]

volumes:
  postgres:
  kafka:
  producer:
  apply:
  lake:
