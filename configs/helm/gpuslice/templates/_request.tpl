{{/*
A pod's request in CEL, read as the shim reads it. CEL has no functions, so these templates stand in for them.
tests/suites/kubernetes/test_policies.py holds both readers to one table.
*/}}

{{/* The pod, or the pod template, in the object that is named. */}}
{{- define "gpuslice.cel.pod" -}}
(request.kind.kind == 'Pod' ? {{ . }} : request.kind.kind == 'CronJob' ? {{ . }}.spec.jobTemplate.spec.template : {{ . }}.spec.template)
{{- end }}

{{- define "gpuslice.cel.hasLimit" -}}
c.?resources.?limits[?'gpuslice.dev/memory'].hasValue()
{{- end }}

{{/* The limit of the container `c`, in bytes. */}}
{{- define "gpuslice.cel.limit" -}}
int(quantity(string(c.resources.limits['gpuslice.dev/memory'])).asApproximateFloat())
{{- end }}

{{/* A size with its unit, in bytes, as a double. quantity() would read 4G as 4e9, and cannot read 4g. */}}
{{- define "gpuslice.cel.bytes" -}}
(double({{ . }}.find('[0-9.]+')) * {'b': 1.0, 'k': 1024.0, 'm': 1048576.0, 'g': 1073741824.0, 't': 1099511627776.0}[{{ . }}.lowerAscii().find('[bkmgt]')])
{{- end }}

{{/* A number of MiB as text. */}}
{{- define "gpuslice.cel.spelt" -}}
(({{ . }}) % 1024 == 0 ? string(({{ . }}) / 1024) + 'Gi' : string({{ . }}) + 'Mi')
{{- end }}

{{/* How many GPUs a slice has. */}}
{{- define "gpuslice.cel.gpus" -}}
({{ . }}.count != '' ? int({{ . }}.count.trim()) : {{ . }}.devices.split(',').size())
{{- end }}

{{- define "gpuslice.cel.asks" -}}
{{- $pod := include "gpuslice.cel.pod" "object" -}}
- name: asks-for-a-slice
  expression: >-
    {{ $pod }}.?metadata.?annotations.orValue({}).exists(k, k.startsWith('gpuslice.dev/')) ||
    {{ $pod }}.spec.?containers.orValue([]).exists(c, {{ include "gpuslice.cel.hasLimit" . }}) ||
    {{ $pod }}.spec.?initContainers.orValue([]).exists(c, {{ include "gpuslice.cel.hasLimit" . }})
{{- end }}

{{- define "gpuslice.cel.variables" -}}
- name: pod
  expression: {{ include "gpuslice.cel.pod" "object" | quote }}
- name: annotations
  expression: variables.pod.?metadata.?annotations.orValue({})
- name: keys
  expression: variables.annotations.filter(k, k.startsWith('gpuslice.dev/'))
- name: hasMemory
  expression: variables.keys.exists(k, k.startsWith('gpuslice.dev/memory'))
- name: initContainers
  expression: variables.pod.spec.?initContainers.orValue([]).map(c, c)
- name: containers
  expression: variables.pod.spec.containers.map(c, c) + variables.initContainers
# The containers whose limits the scheduler adds up.
- name: holders
  expression: >-
    (variables.pod.spec.containers.map(c, c) + variables.initContainers.filter(c, c.?restartPolicy.orValue('') == 'Always'))
    .filter(c, {{ include "gpuslice.cel.hasLimit" . }})
- name: limitMiB
  expression: ([0] + variables.holders.map(c, {{ include "gpuslice.cel.limit" . }})).sum() / 1048576
# What follows a key: '.NAME' for a container's own slice, and '' for the one that the pod's containers share.
- name: named
  expression: variables.containers.map(c, '.' + string(c.name)).filter(s, variables.keys.exists(k, k.endsWith(s)))
- name: scopes
  expression: >-
    (variables.named.size() == 0 || variables.keys.exists(k, k.matches('/(memory|compute|devices|count)$'))
    ? [''] + variables.named : variables.named)
# A container's slice takes the keys that it lacks from the pod's, and `devices` and `count` only together.
- name: slices
  expression: >-
    variables.scopes.map(s, {
    'scope': string(s),
    {{- range list "memory" "reserve" "compute" }}
    '{{ . }}': string(variables.annotations[?'gpuslice.dev/{{ . }}' + s].or(variables.annotations[?'gpuslice.dev/{{ . }}']).orValue('')),
    {{- end }}
    {{- range list "devices" "count" }}
    '{{ . }}': string(variables.annotations[?'gpuslice.dev/{{ . }}' +
    ('gpuslice.dev/devices' + s in variables.keys || 'gpuslice.dev/count' + s in variables.keys ? s : '')].orValue('')),
    {{- end }}
    })
# Every slice's memory on each of its GPUs, rounded up to MiB.
- name: annotatedMiB
  expression: >-
    ([0] + variables.slices.map(s, (s.memory.contains(',') ? 1 : {{ include "gpuslice.cel.gpus" "s" }}) *
    s.memory.split(',').map(v, (int({{ include "gpuslice.cel.bytes" "v" }}) + 1048575) / 1048576).sum())).sum()
{{- end }}

{{/*
A validation of one key's values. Takes a list: the key, a test of its trimmed, lower-case value `v`, and what to write.
*/}}
{{- define "gpuslice.cel.check" -}}
{{- $bad := printf "variables.keys.filter(k, k.matches('/%s([.]|$)') && ![variables.annotations[k].trim().lowerAscii()].all(v, %s))" (index . 0) (index . 1) -}}
- expression: {{ printf "%s.size() == 0" $bad | quote }}
  message: {{ printf "gpuslice.dev/%s: %s" (index . 0) (index . 2) | quote }}
  messageExpression: {{ printf "%s.map(k, k + '=' + variables.annotations[k].find('.{0,60}'))[0] + %s" $bad (printf ": %s" (index . 2) | quote) | quote }}
{{- end }}
