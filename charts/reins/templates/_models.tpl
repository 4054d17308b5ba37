{{/* Every model with its defaults filled in, and its served `name`, as JSON. It refuses what the schema cannot see. */}}
{{- define "reins.models" -}}
{{- $models := dict -}}
{{- $owners := dict -}} {{/* for each name that clients can call, the model that has it */}}
{{- range $key, $given := .Values.models -}}
  {{- $flags := $given.flags | default dict -}}
  {{- $gpu := hasKey $given "gpu" | ternary $given.gpu (not $flags.upstream) -}}
  {{- $derived := dict "gpu" $gpu "flags" $flags "name" ($flags.served_model_name | default $key) -}}
  {{- $defaults := deepCopy $.Values.engines -}}
  {{- if $gpu }}{{ $defaults = mergeOverwrite $defaults (deepCopy $.Values.gpuEngines) }}{{ end -}}
  {{- $_ := set $models $key (mergeOverwrite $defaults (deepCopy $given) $derived) -}}
  {{- $_ := set $owners $derived.name $derived.name -}}
{{- end -}}
{{- $served := keys $owners | sortAlpha -}}
{{- range $key, $model := $models -}}
  {{- $at := printf "models.%q" $key -}}
  {{- range concat ($model.aliases | default list) ($model.loras | default dict | keys) -}}
    {{- if or (has . $served) (ne (get $owners . | default $model.name) $model.name) -}}
      {{- fail (printf "%s: the name %q is already taken, by the model %q." $at . (get $owners .)) -}}
    {{- end -}}
    {{- $_ := set $owners . $model.name -}}
  {{- end -}}
  {{- $others := without $served $model.name -}}
  {{- range $model.fallbacks -}}
    {{- if not (has . $others) -}}
      {{- fail (printf "%s: `fallbacks` has %q, which is not another model's own name. The others are: %s." $at . (join ", " $others | default "none")) -}}
    {{- end -}}
  {{- end -}}
  {{- if and $model.flags.upstream (or $model.gpu $model.loras) -}}
    {{- fail (printf "%s: `gpu` and `loras` have no meaning with an upstream." $at) -}}
  {{- end -}}
  {{- if and $model.upstreamKey (not $model.flags.upstream) -}}
    {{- fail (printf "%s: `upstreamKey` needs `flags.upstream`." $at) -}}
  {{- end -}}
  {{- if and $model.storage.size (gt (int $model.replicas) 1) -}}
    {{- fail (printf "%s: `storage` serves one replica. To share downloads among several, use `modelCacheClaim`." $at) -}}
  {{- end -}}
{{- end -}}
{{- toJson $models -}}
{{- end }}
