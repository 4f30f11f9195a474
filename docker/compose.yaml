# The demo on a Ray head and two workers:  docker compose -f docker/compose.yaml up --build --exit-code-from head
# The multi-GPU tests:                     docker compose -f docker/compose.yaml run --build --rm gpu-tests
name: gradhooks

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile.cpu
  shm_size: 2gb # Docker's 64 MB holds neither Ray's object store nor the gradient buckets
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [ray]
  environment:
    RAY_AUTH_MODE: token

x-worker: &worker
  <<: *node
  depends_on:
    head:
      condition: service_healthy
  volumes: ["token:/home/trainer/.ray:ro"]
  command:
    - sh
    - -c
    - >-
      exec ray start --address head:6379 --node-ip-address "$$(hostname -i)"
      --object-store-memory 200000000 --block

services:
  head:
    <<: *node
    volumes: ["token:/home/trainer/.ray", "runs:/home/trainer/runs"]
    # With no CPUs of its own, the head leaves the ranks to the workers.
    command:
      - sh
      - -ec
      - |
        ray get-auth-token --generate > /dev/null
        ray start --head --port 6379 --node-ip-address "$$(hostname -i)" --num-cpus 0 \
          --object-store-memory 200000000 --include-dashboard false
        exec gradhooks demo --address head:6379 --out runs/demo
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('head', 6379), 2)"]
      interval: 2s
      retries: 60

  worker-1: *worker
  worker-2: *worker

  gpu-tests:
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile.cuda
    working_dir: /opt/gradhooks
    command: [pytest, -m, gpu]
    network_mode: none
    shm_size: 8gb
    ulimits:
      memlock: -1 # NCCL pins memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

# Whoever reaches a Ray port can run code on the cluster. No port is published, and there is no route out.
networks:
  ray:
    internal: true

volumes:
  token:
  runs:
