apiVersion: v2
name: gpuslice
description: Share NVIDIA GPUs between pods, with memory and compute limits that hold
version: 0.1.0
appVersion: 0.1.0
# Validating admission policies are stable from 1.30.
kubeVersion: ">=1.30.0-0"
