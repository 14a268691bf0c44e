apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gpuslice
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
handler: gpuslice
