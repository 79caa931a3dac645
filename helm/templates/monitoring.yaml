{{- $monitoring := .Values.monitoring -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rolemesh.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: {{ quote .Release.Name }}
    rolemesh/metrics: "true"
  ports:
    - {name: http, port: 9100, targetPort: http}

{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rolemesh.metadata" (list . "metrics") | nindent 2 }}
    {{- with $monitoring.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "rolemesh.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ $monitoring.serviceMonitor.interval }}}
{{- end }}

{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rolemesh.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.rules.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "monitoring/alerts.yml" | required "The chart has no monitoring/alerts.yml" | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rolemesh.metadata" (list . "dashboards") | nindent 2 }}
    {{- with $monitoring.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{- /* The sidecar puts the files of all ConfigMaps in one folder. */}}
  {{- range $path, $_ := .Files.Glob "monitoring/dashboards/*.json" }}
  rolemesh-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
