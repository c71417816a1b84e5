# The replicas read this again on a reload. It is a Secret so that it can hold named keys.
apiVersion: v1
kind: Secret
metadata:
  name: endturn-config
stringData:
  serve.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
