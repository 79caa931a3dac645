{{/* The store's address as JSON: the URL for the processes, and the parts of that URL for KEDA. */}}
{{- define "rolemesh.redis" -}}
{{- $redis := .Values.redis -}}
{{- $bundled := printf "%s-redis" (include "rolemesh.prefix" .) -}}
{{- $url := $redis.url | default (printf "redis://%s.%s.svc:6379/0" $bundled .Release.Namespace) -}}
{{- $form := "^(rediss?)(\\+sentinel)?://(?:([^:@/]+)@)?([^@/?]+)(?:/([^@/?]*[^@/?0-9][^@/?]*))?(?:/([0-9]*))?(\\?.*)?$" -}}
{{- if or (not (regexMatch $form $url)) (regexMatch "[?&]\\w*password=" $url) -}}
{{- fail "redis.url must look like redis://host:6379/0 or redis+sentinel://host:26379,host2:26379/SERVICE/0. Put its password in a Secret, and name that in redis.passwordSecret" -}}
{{- end -}}
{{- $part := regexReplaceAll $form $url "${1} ${2} ${3} ${4} ${5} ${6}" | split " " -}}
{{- if ne (empty $part._1) (empty $part._4) -}}
{{- fail "redis.url must name a service if it is a Sentinel's, and only then: redis+sentinel://host:26379/SERVICE/0" -}}
{{- end -}}
{{- $addresses := list -}}
{{- range splitList "," $part._3 -}}
{{- $addresses = append $addresses (regexMatch ":[0-9]+$" . | ternary . (printf "%s:%s" . (empty $part._1 | ternary "6379" "26379"))) -}}
{{- end -}}
{{- $store := dict "url" $url "tls" (eq $part._0 "rediss") "username" $part._2 "addresses" (join "," $addresses) "service" $part._4 "database" ($part._5 | default "0") -}}
{{- if $redis.passwordSecret.name -}}
{{- $_ := set $store "password" $redis.passwordSecret -}}
{{- else if not $redis.url -}}
{{- $_ := set $store "password" (dict "name" $bundled "key" "password") -}}
{{- end -}}
{{- if $redis.caSecret.name -}}
{{- if not $store.tls }}{{ fail "redis.caSecret needs a redis.url that starts with rediss" }}{{ end -}}
{{- $_ := set $store "url" (printf "%s%sssl_ca_certs=/etc/redis-ca/ca.crt" $url (contains "?" $url | ternary "&" "?")) -}}
{{- end -}}
{{- toJson $store -}}
{{- end }}
