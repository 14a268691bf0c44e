apiVersion: v1
kind: Service
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gpuslice, app.kubernetes.io/component: node}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
{{- if .Values.metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) .Values.metrics.serviceMonitor.labels (include "gpuslice.labels" . | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice}
  endpoints:
    - port: metrics
      interval: {{ .Values.metrics.serviceMonitor.interval }}
      # `namespace` and `pod` are to name the slice's pod, and not the one that was scraped.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
