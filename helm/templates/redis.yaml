{{- if not .Values.redis.url }}
{{- $id := list . "redis" }}
{{- $own := .Values.redis.bundled }}
{{- $password := (include "rolemesh.redis" . | fromJson).password }}
{{- if not .Values.redis.passwordSecret.name }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rolemesh.metadata" $id | nindent 2 }}
data:
  password: {{ lookup "v1" "Secret" .Release.Namespace $password.name | dig "data" "password" (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rolemesh.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "rolemesh.selector" $id | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rolemesh.metadata" $id | nindent 2 }}
spec:
  serviceName: {{ include "rolemesh.prefix" . }}-redis
  replicas: 1
  selector:
    matchLabels:
      {{- include "rolemesh.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rolemesh.selector" $id | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- include "rolemesh.unprivileged" 999 | nindent 8 }}
      {{- pick $own "nodeSelector" "tolerations" "affinity" | toYaml | nindent 6 }}
      {{- include "rolemesh.pullSecrets" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $own.image }}
          args: [
            valkey-server, --port, "6379", --dir, /data, --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes", --appendfsync, always, --save, "",
            --maxmemory, {{ quote $own.maxmemory }}, --maxmemory-policy, noeviction
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {{ toJson $password }}}
          ports:
            - {name: redis, containerPort: 6379}
          {{- /* No liveness probe: it could only cut short the loading of a long log. */}}
          readinessProbe:
            exec:
              command: [sh, -c, "valkey-cli ping | grep -q PONG"]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          resources: {{ toJson $own.resources }}
          securityContext:
            {{- include "rolemesh.confined" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $own.storage }}}
{{- end }}
