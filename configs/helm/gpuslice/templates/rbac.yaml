apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- if .Values.evictAfterSeconds }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice}
subjects:
  - {kind: ServiceAccount, name: gpuslice, namespace: {{ .Release.Namespace }}}
---
# RBAC cannot say "its own node", nor "this one resource".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-agent
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice'
  validations:
    - expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [request.name]
      message: gpuslice's agent may change only the node that it runs on
    - expression: >-
        ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(f, dyn(object.metadata)[?f] == dyn(oldObject.metadata)[?f]) &&
        [dyn(object.status), dyn(oldObject.status)].all(side, side.all(f, f in ['capacity', 'allocatable']
        ? side[f].all(r, r == 'gpuslice.dev/memory' || dyn(object.status)[f][?r] == dyn(oldObject.status)[f][?r])
        : dyn(object.status)[?f] == dyn(oldObject.status)[?f]))
      message: gpuslice's agent may change only gpuslice.dev/memory
---
{{ include "gpuslice.deny" (list . "gpuslice-agent") }}
