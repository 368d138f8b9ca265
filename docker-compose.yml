# A fleet on one machine. docs/deployment.md lists the variables, which go in a .env file beside this one.

x-redis-url: &redis-url
  SYNAPSE_REDIS_URL: redis://:${REDIS_PASSWORD:?put it in .env, as docs/deployment.md shows}@redis:6379/0

x-settings: &settings
  <<: *redis-url
  SYNAPSE_MODEL: ${SYNAPSE_MODEL:-}
  SYNAPSE_BASE_URL: ${SYNAPSE_BASE_URL:-}
  SYNAPSE_API_KEY: ${SYNAPSE_API_KEY:-}
  SYNAPSE_MODEL_CONCURRENCY: ${SYNAPSE_MODEL_CONCURRENCY:-}
  SYNAPSE_MODEL_PER_MINUTE: ${SYNAPSE_MODEL_PER_MINUTE:-}
  SYNAPSE_LEASE_SECONDS: ${SYNAPSE_LEASE_SECONDS:-}
  SYNAPSE_RETENTION: ${SYNAPSE_RETENTION:-}
  SYNAPSE_MAX_BACKLOG: ${SYNAPSE_MAX_BACKLOG:-}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-synapse: &synapse
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment: *settings
  volumes:
    - ${WORKFLOW_FOLDER:-./examples}:/workflows:ro
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  redis:
    image: redis:7.2
    command: [redis-server, /etc/redis/redis.conf, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - ./deploy/redis.conf:/etc/redis/redis.conf:ro
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 2m
    restart: unless-stopped

  rules:
    <<: *synapse
    command: >-
      synapse worker --pool rules
      ${WORKFLOWS:-canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml}

  llm:
    <<: *synapse
    command: >-
      synapse worker --pool llm
      ${WORKFLOWS:-canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml}

  solver:
    <<: *synapse
    command: >-
      synapse worker --pool solver
      ${WORKFLOWS:-canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml}

  beat:
    <<: *synapse
    command: >-
      synapse beat
      ${WORKFLOWS:-canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml}

  api:
    <<: *synapse
    command: >-
      synapse serve --host 0.0.0.0 --port 8000 --allow-host api
      ${WORKFLOWS:-canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml}
    environment:
      <<: *settings
      SYNAPSE_API_TOKEN: ${SYNAPSE_API_TOKEN:?put it in .env, as docs/deployment.md shows}
    ports: ["127.0.0.1:8000:8000"]

  flower:
    <<: *synapse
    command: synapse flower --host 0.0.0.0 --port 5555
    environment:
      <<: *redis-url
      SYNAPSE_FLOWER_PASSWORD: ${SYNAPSE_FLOWER_PASSWORD:?put it in .env, as docs/deployment.md shows}
    ports: ["127.0.0.1:5555:5555"]

  ollama:
    image: ollama/ollama
    profiles: [ollama]
    volumes:
      - ollama:/root/.ollama
    restart: unless-stopped

volumes:
  redis:
  ollama:
