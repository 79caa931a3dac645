{{/* What the names of the release's objects start with: at most 24 characters, and fit for a Service. */}}
{{- define "rolemesh.prefix" -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,23}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "r%s" .Release.Name | replace "." "-" | trunc 15 }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/*
A role's name as part of a DNS label. One that has to lose something gets a hash, after a "--" that no other has.
With the prefix it fits the 54 characters that KEDA allows. rolemesh/deploy/compose.py has the same rule.
*/}}
{{- define "rolemesh.worker" -}}
{{- if and (regexMatch "^[a-z0-9]+(_[a-z0-9]+)*$" .) (le (len .) 22) -}}
worker-{{ replace "_" "-" . }}
{{- else -}}
worker-{{ lower . | replace "_" "-" | trunc 12 | trimAll "-" }}--{{ sha256sum . | trunc 8 }}
{{- end -}}
{{- end }}

{{/* Takes (list $ COMPONENT), as do the next templates. */}}
{{- define "rolemesh.selector" -}}
app.kubernetes.io/name: rolemesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The output ends with the labels, so that the caller can add more. */}}
{{- define "rolemesh.metadata" -}}
name: {{ include "rolemesh.prefix" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "rolemesh.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}
