# Gives the engine an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build --detach
services:
  engine:
    build:
      context: .
      args:
        TORCH: cuda
    command: [engine, --device, cuda, --model, "${MODEL:-ibm-granite/granite-4.0-350m}"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
