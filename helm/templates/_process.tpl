{{/* What the restricted Pod Security Standard asks of a container, and a read-only root. */}}
{{- define "rolemesh.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* The same for a pod. Takes a user id. */}}
{{- define "rolemesh.unprivileged" -}}
runAsNonRoot: true
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
The Deployment and disruption budget of one `rolemesh` command.
Takes (dict "root" $ "component" NAME "words" COMMAND "settings" (what rolemesh.settings gives)).
*/}}
{{- define "rolemesh.process" -}}
{{- $values := .root.Values -}}
{{- $id := list .root .component -}}
{{- $own := .settings -}}
{{- $store := include "rolemesh.redis" .root | fromJson -}}
{{- $wiring := dict "ROLEMESH_MESH_FILE" $values.meshPath "ROLEMESH_REDIS_URL" $store.url "ROLEMESH_DRAIN" (printf "%ds" (int $own.drainSeconds)) -}}
{{- with $store.password }}{{ $_ := set $wiring "ROLEMESH_REDIS_PASSWORD" (dict "secretKeyRef" .) }}{{ end -}}
{{- if $values.redis.sentinelPasswordSecret.name }}{{ $_ := set $wiring "ROLEMESH_REDIS_SENTINEL_PASSWORD" (dict "secretKeyRef" $values.redis.sentinelPasswordSecret) }}{{ end -}}
{{- if $values.broker.urlSecret.name }}{{ $_ := set $wiring "ROLEMESH_BROKER_URL" (dict "secretKeyRef" $values.broker.urlSecret) }}{{ end -}}
{{- range $name, $instead := dict "ROLEMESH_MESH_FILE" "meshPath" "ROLEMESH_REDIS_URL" "redis.url" "ROLEMESH_REDIS_PASSWORD" "redis.passwordSecret" "ROLEMESH_DRAIN" "drainSeconds" -}}
{{- if hasKey $own.env $name }}{{ fail (printf "The chart sets %s itself. Set %s instead" $name $instead) }}{{ end -}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rolemesh.metadata" $id | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $own) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "rolemesh.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "rolemesh.selector" $id | fromYaml) (dict "rolemesh/metrics" "true") ($own.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/mesh" (sha256sum $values.mesh)) ($own.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add (int $own.drainSeconds) 10 }}
      automountServiceAccountToken: {{ not (empty $own.serviceAccountName) }}
      {{- /* A Service named rolemesh-... would otherwise set ROLEMESH_... variables. */}}
      enableServiceLinks: false
      securityContext:
        {{- mergeOverwrite (include "rolemesh.unprivileged" 10001 | fromYaml) ($own.podSecurityContext | default dict) | toYaml | nindent 8 }}
      {{- with pick $own "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "serviceAccountName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- if not (hasKey $own "topologySpreadConstraints") }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rolemesh.selector" $id | nindent 14 }}
      {{- end }}
      {{- include "rolemesh.pullSecrets" .root | nindent 6 }}
      containers:
        - name: {{ first .words }}
          image: {{ required "Name the image that holds your handlers: --set image=REPOSITORY:TAG" $own.image | quote }}
          imagePullPolicy: {{ $values.imagePullPolicy }}
          {{- /* `command` would replace the image's entry point, an init that reaps the handlers' child processes. */}}
          args: {{ concat (list "rolemesh") .words (list "--host" "0.0.0.0" "--port" "9100") | toJson }}
          ports:
            - {name: http, containerPort: 9100}
          env:
            {{- range $name, $value := merge $wiring $own.env }}
            - name: {{ quote $name }}
              {{- if kindIs "map" $value }}
              valueFrom: {{ toJson $value }}
              {{- else }}
              {{- /* Kubernetes would expand $(NAME), and Helm would write a million as 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | toJson }}
              {{- end }}
            {{- end }}
          {{- with $own.secrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div (int ($own.startupSeconds | default 300)) 2 }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "rolemesh.confined" . | nindent 12 }}
          volumeMounts:
            {{- /* Only the one file is mounted, so that the handlers beside it stay visible. */}}
            - {name: mesh, mountPath: {{ quote $values.meshPath }}, subPath: mesh.yaml, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.redis.caSecret.name }}
            - {name: redis-ca, mountPath: /etc/redis-ca, readOnly: true}
            {{- end }}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: mesh
          configMap: {name: {{ include "rolemesh.prefix" .root }}-mesh}
        - name: tmp
          emptyDir: {}
        {{- with $values.redis.caSecret.name }}
        - name: redis-ca
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ quote $values.redis.caSecret.key }}, path: ca.crt}]
        {{- end }}
        {{- range $own.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rolemesh.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 $own }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rolemesh.selector" $id | nindent 6 }}
{{- end }}

{{- define "rolemesh.pullSecrets" -}}
imagePullSecrets: [{{ range .Values.imagePullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end }}
