# One volume as model_dir, which every pod reads. What is put in it is served, with no restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - claim.yaml

configMapGenerator:
  - name: gpt2-serve-settings
    behavior: merge
    literals:
      - GPT2_SERVE_MODEL_DIR=/model-dir

patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes
        value: [{name: model-dir, persistentVolumeClaim: {claimName: gpt2-serve-model-dir}}]
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts
        value: [{name: model-dir, mountPath: /model-dir, readOnly: true}]
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: model-dir, persistentVolumeClaim: {claimName: gpt2-serve-model-dir}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: model-dir, mountPath: /model-dir, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/-
        value: {name: model-dir, persistentVolumeClaim: {claimName: gpt2-serve-model-dir}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
        value: {name: model-dir, mountPath: /model-dir, readOnly: true}
