# Add a storageClassName if the default class does not offer ReadWriteMany. User 1000 must be able to read
# what your training jobs write here.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpt2-serve-model-dir
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
