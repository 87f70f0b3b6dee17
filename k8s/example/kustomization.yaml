# A whole installation. Copy this folder beside itself and edit it: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: gpt2-serve

resources:
  - ../overlays/gpu  # or ../overlays/cpu

components:
  - ../components/stores         # Redis and PostgreSQL, if you have none
  - ../components/monitoring     # needs the Prometheus operator
  # - ../components/model-cache  # needs ReadWriteMany storage that user 1000 can write to
  # - ../components/model-dir    # needs ReadWriteMany storage too

images:
  - {name: gpt2-serve, newName: registry.example/gpt2-serve}

configMapGenerator:
  - name: gpt2-serve-settings
    behavior: merge
    literals:
      - GPT2_SERVE_MODEL=openai-community/gpt2
      - GPT2_SERVE_MAX_REPLICAS=4
