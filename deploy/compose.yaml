# LASTWORD_API_KEY=... docker compose -f deploy/compose.yaml up cpu    (or: up cuda)
name: lastword

x-server: &server
  environment:
    LASTWORD_API_KEY: ${LASTWORD_API_KEY:?set it to the key that callers must send}
    LASTWORD_MODEL:
    HF_TOKEN:
  ports: ["127.0.0.1:8000:8000"]
  volumes: ["cache:/cache"]
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 60s  # above drain_timeout

services:
  cpu:
    <<: *server
    image: lastword:cpu
    build: {context: .., dockerfile: deploy/Dockerfile}

  cuda:
    <<: *server
    profiles: [cuda]
    image: lastword:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, args: {DEVICE: cuda}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  cache:
