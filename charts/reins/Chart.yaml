apiVersion: v2
name: reins
description: An LLM inference server in which every request is recorded, streamed and abortable
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
