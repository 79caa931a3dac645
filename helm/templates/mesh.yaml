apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rolemesh.metadata" (list . "mesh") | nindent 2 }}
data:
  mesh.yaml: {{ quote .Values.mesh }}
