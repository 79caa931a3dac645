{{- $mesh := include "rolemesh.mesh" . | fromJson -}}
{{- $roles := $mesh.roles | default dict -}}
{{- $store := include "rolemesh.redis" . | fromJson -}}
{{- $authenticated := or $store.password .Values.redis.sentinelPasswordSecret.name .Values.redis.caSecret.name -}}
{{- $scaled := false -}}
{{- range keys .Values.roles -}}
{{- if not (hasKey $roles .) -}}
{{- fail (printf "roles.%s is not a role of mesh.yaml, which has: %s" . (keys $roles | sortAlpha | join ", ")) -}}
{{- end -}}
{{- end -}}

{{- range $role, $spec := $roles }}
{{- $component := include "rolemesh.worker" $role }}
{{- $settings := include "rolemesh.settings" (list $ $.Values.workers (get $.Values.roles $role | default dict)) | fromJson }}
{{ include "rolemesh.process" (dict "root" $ "component" $component "words" (list "worker" $role) "settings" $settings) }}
{{- with $settings.autoscaling }}
{{- if .enabled }}
{{- $scaled = true }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "Role %s has autoscaling.minReplicas above maxReplicas" $role) }}
{{- end }}
{{- $tasks := include "rolemesh.resolve" (list (.tasksPerReplica | default $spec.concurrency | default "") $settings.env) | default "32" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "rolemesh.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "rolemesh.prefix" $ }}-{{ $component }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  pollingInterval: {{ int .pollingSeconds }}
  cooldownPeriod: {{ int .cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ min (int .cooldownSeconds) 3600 }}
  triggers:
    - type: {{ empty $store.service | ternary "redis" "redis-sentinel" }}
      metadata:
        {{- if $store.service }}
        addresses: {{ quote $store.addresses }}
        sentinelMaster: {{ quote $store.service }}
        {{- else }}
        address: {{ quote $store.addresses }}
        {{- end }}
        {{- with $store.username }}
        username: {{ quote . }}
        {{- end }}
        databaseIndex: {{ quote $store.database }}
        {{- if and $store.tls (not $.Values.redis.caSecret.name) }}
        enableTLS: "true"
        {{- end }}
        {{- /* The key holds a set. This trigger counts the members of a set as well as those of a list. */}}
        listName: {{ printf "%s:demand:%s" (include "rolemesh.resolve" (list $mesh.name $settings.env)) $role | quote }}
        listLength: {{ quote $tasks }}
      {{- if $authenticated }}
      authenticationRef:
        name: {{ include "rolemesh.prefix" $ }}-keda
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $scaled $authenticated }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "rolemesh.metadata" (list . "keda") | nindent 2 }}
spec:
  secretTargetRef:
    {{- with $store.password }}
    - {parameter: password, name: {{ quote .name }}, key: {{ quote .key }}}
    {{- end }}
    {{- with .Values.redis.sentinelPasswordSecret }}
    {{- if .name }}
    - {parameter: sentinelPassword, name: {{ quote .name }}, key: {{ quote .key }}}
    {{- end }}
    {{- end }}
    {{- if .Values.redis.caSecret.name }}
    - {parameter: ca, name: {{ quote .Values.redis.caSecret.name }}, key: {{ quote .Values.redis.caSecret.key }}}
    - {parameter: tls, name: {{ include "rolemesh.prefix" . }}-keda, key: tls}
---
{{- /* KEDA reads `ca` only if TLS is turned on in the same place. */}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rolemesh.metadata" (list . "keda") | nindent 2 }}
stringData: {tls: enable}
    {{- end }}
{{- end }}
