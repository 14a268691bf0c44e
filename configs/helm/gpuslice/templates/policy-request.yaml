{{- $gpus := 16 }}
{{- $number := `[0-9]+([.][0-9]+)?[\s\pZ]*` }}
{{- $least := dig "placement" "min_memory" "576Mi" .Values.config }}
{{- $bytes := include "gpuslice.cel.bytes" "each" }}
{{- $limit := include "gpuslice.cel.limit" . }}
{{- $hasLimit := include "gpuslice.cel.hasLimit" . }}
{{- $annotated := include "gpuslice.cel.spelt" "variables.annotatedMiB" }}
{{- $limited := include "gpuslice.cel.spelt" "variables.limitMiB" -}}
# Refuses a request that the shim would refuse on any node, and one that takes more than the scheduler and quotas count.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-request
  labels: {{- include "gpuslice.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      # A fault in a template is shown at `kubectl apply`, and not later in its controller's events.
      - apiGroups: [apps, batch]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
  matchConditions:
    {{- include "gpuslice.cel.asks" . | nindent 4 }}
    - name: is-new
      expression: >-
        oldObject == null || {{ include "gpuslice.cel.pod" "object" }} != {{ include "gpuslice.cel.pod" "oldObject" }}
  variables:
    {{- include "gpuslice.cel.variables" . | nindent 4 }}
    # What a template leaves out is filled in when its pods are made.
    - name: isFilledLater
      expression: request.kind.kind != 'Pod' && {{ ne (include "gpuslice.mutatingApi" .) "" }}
    - name: unknownKeys
      expression: >-
        variables.keys.filter(k, !k.matches('^gpuslice[.]dev/(memory|reserve|compute|weight|priority|devices|count|wait)([.][^.]+)?$'))
    - name: nearKeys
      expression: variables.annotations.filter(k, !k.startsWith('gpuslice.dev/') && k.matches('(?i)^gpuslice([.][a-z]+)?/'))
    - name: strayKeys
      expression: variables.keys.filter(k, k.matches('/.*[.]') && !variables.named.exists(s, k.endsWith(s)))
    - name: oddLimits
      expression: >-
        variables.containers.filter(c, {{ $hasLimit }} && {{ $limit }} % 1048576 != 0)
    - name: withoutMemory
      expression: variables.slices.filter(s, s.memory == '')
    # Another scheduler places the pod and counts its memory. Our annotations only say how to treat it.
    - name: isAnotherTools
      expression: >-
        variables.holders.size() == 0 && variables.keys.all(k, k.matches('/(priority|weight|reserve|wait)([.]|$)')) &&
        (variables.annotations.exists(k, k.matches('^(gpu-fraction$|gpu-memory$|nvidia[.]com/container[.].+[.]gpu-memory[.])')) ||
        variables.containers.exists(c, c.?resources.?limits.orValue({}).exists(k,
        k.matches('^(nvidia[.]com/gpu|volcano[.]sh/vgpu-|koordinator[.]sh/gpu|aliyun[.]com/gpu-mem)'))))
    - name: toAdd
      expression: >-
        (variables.hasMemory || variables.isAnotherTools || variables.isFilledLater ? [] :
        ['the annotation gpuslice.dev/memory: ' +
        {{ include "gpuslice.cel.spelt" (printf "variables.limitMiB / %s" (include "gpuslice.cel.gpus" "variables.slices[0]")) }}]) +
        (variables.holders.size() > 0 || variables.isAnotherTools || variables.isFilledLater ? [] :
        ['resources: {limits: {gpuslice.dev/memory: ' + {{ $annotated }} + '}} to the container ' + string(variables.containers[0].name)]) +
        (has(variables.pod.spec.runtimeClassName) || variables.isFilledLater ? [] : ["runtimeClassName: gpuslice to the pod's spec"])
  # The first that fails is the one that the user sees, and each relies on those above it.
  validations:
    - expression: variables.oddLimits.size() == 0
      messageExpression: >-
        variables.oddLimits.map(c, 'the limit gpuslice.dev/memory: ' + string(c.resources.limits['gpuslice.dev/memory']) +
        ' of the container ' + string(c.name))[0] +
        ' is not a whole number of MiB (in a limit, G and M are powers of 1000); write Gi or Mi, such as 4Gi'
    - expression: variables.unknownKeys.size() == 0
      messageExpression: >-
        variables.unknownKeys[0] + ': there is no such key; the keys are memory, reserve, compute, weight, priority, devices, count, wait'
    - expression: variables.nearKeys.size() == 0
      messageExpression: >-
        variables.nearKeys[0] + ': gpuslice reads no such annotation; write gpuslice.dev/' + variables.nearKeys[0].split('/')[1]
    - expression: variables.strayKeys.size() == 0
      messageExpression: >-
        variables.strayKeys[0] + ': the pod has no such container; after the dot write one of ' +
        variables.containers.map(c, string(c.name)).join(', ')
    - expression: variables.keys.all(k, bytes(string(variables.annotations[k])).size() <= 4096)
      message: a value under gpuslice.dev/ has at most 4096 bytes
    {{- range list
      (list "memory" "!v.contains('%')"
        "the scheduler cannot size a share of a card; write a size such as 4Gi")
      (list "memory" (printf "v.split(',').size() <= %d && v.split(',').all(each, each.trim().matches(r'^%s(b|[kmgt]i?b?)$'))" $gpus $number)
        "write a size with its unit, such as 4Gi, 3000Mi or 1.5g, or one for each GPU, such as 4Gi,8Gi")
      (list "memory" (printf "v.split(',').all(each, %s >= %s)" $bytes (include "gpuslice.cel.bytes" (quote $least)))
        (printf "that is too small to hold a CUDA context; write %s or more" $least))
      (list "memory" (printf "v.split(',').all(each, %s <= 1e15)" $bytes)
        "that is more than any GPU has; write a size such as 4Gi")
      (list "reserve" (printf `v.split(',').size() <= %d && v.split(',').all(each, each.trim().matches(r'^(0+([.]0+)?|%s(b|[kmgt]i?b?)|0*([0-9]{1,2}([.][0-9]+)?|100([.]0+)?)[\s\pZ]*%%)$'))` $gpus $number)
        "write 0, a size with its unit such as 1Gi, or a share of the card such as 10%; or one for each GPU")
      (list "compute" (printf `v.split(',').size() <= %d && v.split(',').all(each, each.trim().matches(r'^0*([1-9][0-9]?|100)[\s\pZ]*%%?$'))` $gpus)
        "write a whole percentage from 1 to 100, such as 25 for a quarter of the card's time")
      (list "weight" "v.matches('^0*([1-9][0-9]{0,2}|1000)$')"
        "write a whole number from 1 to 1000; the default is 100")
      (list "priority" "v in ['high', 'normal', 'low']"
        "write high, normal or low")
      (list "devices" "v == 'all' || v.split(',').all(each, each.trim().matches('^([0-9]{1,9}|gpu-[0-9a-f-]+)$'))"
        "write NVML indices such as 0,1, or UUIDs or their starts such as GPU-8f3a")
      (list "count" (printf "v.matches('^0*[1-9][0-9]?$') && int(v) <= %d" $gpus)
        (printf "write a number of GPUs from 1 to %d" $gpus))
      (list "wait" (printf `v.matches(r'^(%s(ms|s|m|h)[\s\pZ]*)+$') && v.matches('[1-9]')` $number)
        "write a time above zero with its unit, such as 500ms, 30s, 5m or 1h")
    }}
    {{- include "gpuslice.cel.check" . | nindent 4 }}
    {{- end }}
    {{- range list (list "devices" "false" "devices") (list "weight" "false" "weight") (list "priority" "v != 'high'" "highPriority") }}
    {{- $namespaces := get $.Values.allow (last .) | default list }}
    {{- if not (has "*" $namespaces) }}
    {{- include "gpuslice.cel.check" (list (first .)
      (printf "%s || request.namespace in %s" (index . 1) (toJson $namespaces))
      (printf "this namespace may not ask for that; leave it out, or have the namespace added to allow.%s in the chart's values" (last .))) | nindent 4 }}
    {{- end }}
    {{- end }}
    - expression: variables.slices.all(s, s.count != '' || s.devices.trim().lowerAscii() != 'all')
      message: "gpuslice.dev/devices=all: the scheduler cannot tell how many GPUs that is; list them, or write gpuslice.dev/count"
    - expression: variables.withoutMemory.size() == 0 || variables.isAnotherTools || (!variables.hasMemory && variables.holders.size() > 0)
      messageExpression: >-
        'a slice needs a memory limit, which is what the scheduler places; add an annotation such as gpuslice.dev/memory' +
        variables.withoutMemory[0].scope + ': 4Gi'
    - expression: >-
        variables.slices.all(s, [s.memory, s.reserve, s.compute].all(v,
        !v.contains(',') || v.split(',').size() == {{ include "gpuslice.cel.gpus" "s" }}))
      message: give gpuslice.dev/memory, reserve and compute one value for all GPUs, or one for each with a matching count or devices
    # The pod's reserve gives way to a container's own memory. Only the node can size a share.
    - expression: >-
        variables.slices.all(s, s.memory == '' || s.reserve == '' ||
        (!('gpuslice.dev/reserve' + s.scope in variables.keys) && 'gpuslice.dev/memory' + s.scope in variables.keys) ||
        {{ toJson (until $gpus) }}.all(i, [s.reserve.split(',')].all(rs, [s.memory.split(',')].all(ms,
        [rs[i % rs.size()]].all(r, [ms[i % ms.size()]].all(m, r.contains('%') || !r.matches('[1-9]') ||
        {{ include "gpuslice.cel.bytes" "r" }} <= {{ include "gpuslice.cel.bytes" "m" }}))))))
      message: gpuslice.dev/reserve is above memory, of which it is a part; write less, or 0
    - expression: variables.toAdd.size() == 0
      messageExpression: >-
        'the request for a slice is not complete; add ' + variables.toAdd.join(', and ')
    - expression: >-
        !variables.hasMemory || variables.holders.size() == 0 || variables.limitMiB == variables.annotatedMiB
      messageExpression: >-
        'the annotations take ' + {{ $annotated }} + ' of GPU memory in all, and the limits gpuslice.dev/memory add up to ' +
        {{ $limited }} + '; make them equal'
    - expression: variables.pod.spec.?runtimeClassName.orValue('gpuslice') == 'gpuslice'
      messageExpression: >-
        'runtimeClassName: ' + string(variables.pod.spec.runtimeClassName) + ' would not limit the pod; write runtimeClassName: gpuslice'
    - expression: "variables.isAnotherTools || !variables.containers.exists(c, c.?resources.?limits[?'nvidia.com/gpu'].orValue('0') != '0')"
      message: nvidia.com/gpu asks for whole cards, which gpuslice does not count; ask for those or for a slice, and not both
---
{{ include "gpuslice.deny" (list . "gpuslice-request") }}
