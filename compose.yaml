# Reins with PostgreSQL and Redis. docs/operating/deploying.md says how to make .env, the first admin and the first key.
name: reins

x-reins: &reins
  build: .
  init: true # as process 1, Reins would be immune to the signal with which it ends a stop that hangs
  env_file: .env
  environment:
    DATABASE_URL: postgresql://reins:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/reins
    REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  volumes:
    - data:/data
  restart: unless-stopped
  stop_grace_period: 40s # keep this at least 30 s above REINS_DRAIN_SECONDS

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: reins
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    restart: unless-stopped
    healthcheck:
      # It checks over TCP, because the temporary server that sets up a new volume listens only on a Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, reins]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7.2
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s

  migrate:
    <<: *reins
    command: [migrate]
    restart: "no"
    healthcheck:
      disable: true
    depends_on:
      postgres:
        condition: service_healthy

  engine:
    <<: *reins
    # With --device auto, the engine would stop on a host that has a GPU, since this container is not given it.
    command: [engine, --device, cpu, --model, "${MODEL:-ibm-granite/granite-4.0-350m}"]
    healthcheck:
      disable: true # an engine serves no HTTP; it exits when its model hangs, and is then restarted
    depends_on:
      migrate:
        condition: service_completed_successfully
      redis:
        condition: service_healthy

  web:
    <<: *reins
    command: [web, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    # Compose stops services in reverse order, so the engine still serves while the web process drains.
    depends_on:
      engine:
        condition: service_started

volumes:
  data:
  postgres:
