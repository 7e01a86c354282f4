# Two replicas of the cafe on one Redis. With --no-auth they serve anyone, so they are published on loopback only.
# The chat page: http://127.0.0.1:8000/?replica=http://127.0.0.1:8001&replica=http://127.0.0.1:8002
x-cafe: &cafe
  build: .
  command: redis-sessions serve agents --host 0.0.0.0 --no-auth --allow-origins http://127.0.0.1:8000
  environment:
    REDIS_URL: redis://redis:6379/0
    REDIS_SESSIONS_ARCHIVE: # passed on if set; see the archiver
    GOOGLE_API_KEY: # passed on if set; without it the cafe uses its scripted model
  depends_on:
    redis:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/ready')
    interval: 5s
    timeout: 5s
    start_period: 30s
  restart: unless-stopped

services:
  redis:
    image: redis:8
    command: redis-server --appendonly yes --appendfsync always --maxmemory 256mb --maxmemory-policy noeviction
    volumes:
      - sessions:/data
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
    restart: unless-stopped

  cafe-a:
    <<: *cafe
    ports: ["127.0.0.1:8001:8080"]

  cafe-b:
    <<: *cafe
    ports: ["127.0.0.1:8002:8080"]

  # Apart from the replicas, so that the page still loads when either of them is down.
  chat:
    build: .
    command: python -m http.server 8080 --bind 0.0.0.0 --directory agents/chat
    init: true # as process 1, it would ignore SIGTERM
    ports: ["127.0.0.1:8000:8080"]
    restart: unless-stopped

  # These two start with `--profile archive`, and this line in .env:
  # REDIS_SESSIONS_ARCHIVE=postgresql://postgres@postgres/postgres
  postgres:
    profiles: [archive]
    image: postgres:17
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust # like Redis, it has no password and no published port
    volumes:
      - archive:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      start_period: 30s
    restart: unless-stopped

  archiver:
    profiles: [archive]
    build: .
    command: sh -c 'while redis-sessions archive --idle 7d; do sleep 3600; done; exit 1'
    init: true
    environment:
      REDIS_URL: redis://redis:6379/0
      REDIS_SESSIONS_ARCHIVE: # no default, or it could archive where the replicas do not look
    depends_on:
      redis:
        condition: service_healthy
      postgres:
        condition: service_healthy
    restart: unless-stopped

volumes:
  archive:
  sessions:
