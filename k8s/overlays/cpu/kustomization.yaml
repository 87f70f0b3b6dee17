# Each generator has a pod with six cores for itself, and one for Ray and its proxy.
# This is not a whole installation: start from ../../example.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

images:
  - {name: gpt2-serve, newTag: 0.3.0-cpu}

configMapGenerator:
  - name: gpt2-serve-settings
    behavior: merge
    literals:
      - GPT2_SERVE_DEVICE=cpu
      # Not the default: the graph may be built before there is a worker whose cores it could count.
      - GPT2_SERVE_THREADS=6

patches:
  - target: {kind: RayService}
    patch: |
      - {op: test, path: /spec/rayClusterConfig/workerGroupSpecs/0/groupName, value: generator}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "7", memory: 6Gi}
          limits: {cpu: "7", memory: 6Gi}
