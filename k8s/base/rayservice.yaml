# For KubeRay 1.7: a head that runs no replica, generator pods, and light pods for everything else.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gpt2-serve
spec:
  # So that losing the head cuts no connection.
  excludeHeadPodFromServeSvc: true
  # After an upgrade, the old cluster finishes its streams before it is deleted.
  rayClusterDeletionDelaySeconds: 330

  # Settings come from the ConfigMap and the Secret. Do not set ray_actor_options here: they would replace
  # all of the builder's, which keep replicas off the head. A running cluster ignores an edit of http_options
  # or controller_options.
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    # gpt2_serve/cluster/options.py gives the reasons. No RAY_SERVE_PROXY_USE_GRPC: Serve's gRPC takes
    # minutes to notice a node that has gone silent.
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.middleware
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.controller.setup
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2147483647"
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "120"
          RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "30"
    applications:
      - name: gpt2
        route_prefix: /
        import_path: deployments.app:build
        deployments:
          - name: Generator
            user_config:
              max_batch_size: 32
              batch_wait_timeout_s: 0.002
          # The builder would size these by the workers that happen to have joined. One of each to a light
          # pod bounds the pod's memory, and makes a further replica ask for a further pod.
          - name: Ingress
            max_replicas_per_node: 1
            autoscaling_config:
              min_replicas: 2
              max_replicas: 4
              target_ongoing_requests: 128
              upscale_delay_s: 10
              downscale_delay_s: 300
          - name: Tokenizer
            max_replicas_per_node: 1
            autoscaling_config:
              min_replicas: 2
              max_replicas: 4
              target_ongoing_requests: 16
              upscale_delay_s: 10
              downscale_delay_s: 300
          - name: Embedder
            max_replicas_per_node: 1
            autoscaling_config:
              min_replicas: 0
              max_replicas: 4
              target_ongoing_requests: 32
              upscale_delay_s: 10
              downscale_delay_s: 300
          - name: Pipeline
            max_replicas_per_node: 1
            autoscaling_config:
              min_replicas: 0
              max_replicas: 4
              target_ongoing_requests: 32
              upscale_delay_s: 10
              downscale_delay_s: 300

  rayClusterConfig:
    rayVersion: 2.61.0
    # A named secret, and not a new one for each cluster, so that Prometheus keeps its token over an upgrade.
    authOptions:
      mode: token
      secretName: gpt2-serve
    # No externalStorageNamespace: the two clusters of an upgrade must not share one.
    gcsFaultToleranceOptions:
      redisAddress: gpt2-serve-redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: gpt2-serve, key: redis_password}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:
      # The head offers no core, and this label turns away the replicas that ask for none.
      labels:
        gpt2-serve/dedicated: "true"
      rayStartParams:
        num-cpus: "0"
        # It holds only large messages in flight. The default is 30% of the pod's memory.
        object-store-memory: &object-store "268435456"
      template:
        metadata: &pod-metadata
          labels: {app: gpt2-serve}
        spec:
          # Otherwise each Service named gpt2-serve-* injects GPT2_SERVE_* variables.
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: &image gpt2-serve:0.3.0
              securityContext: *container-security
              # Every pod has the settings, because Ray may run the builder on any node.
              envFrom: &settings
                - configMapRef: {name: gpt2-serve-settings}
              env:
                - &api-keys
                  name: GPT2_SERVE_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: gpt2-serve, key: api_keys}
                - &database-url
                  name: GPT2_SERVE_DATABASE_URL
                  valueFrom:
                    secretKeyRef: {name: gpt2-serve, key: database_url}
                - &hf-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: gpt2-serve, key: hf_token, optional: true}
                # A replica that was streaming to a silent node answers nobody until that connection fails.
                # With the defaults that takes a minute, and Serve kills the replica.
                - &keepalive-time {name: RAY_grpc_client_keepalive_time_ms, value: "10000"}
                - &keepalive-timeout {name: RAY_grpc_client_keepalive_timeout_ms, value: "15000"}
                # A head has nothing to drain, and its replacement waits for it to go.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
                # Requests wait for a silent node until it has missed five checks, 3 s apart. With the
                # default of 10,000 that takes a minute.
                - {name: RAY_health_check_timeout_ms, value: "3000"}
                # Despite its name, a new head kills each replica that it has not taken over by then. The
                # default is 30, and workers can take that long to hear of the head.
                - {name: RAY_SERVE_SLOW_STARTUP_WARNING_S, value: "300"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
                # The autoscaler's. KubeRay adds its container, with no way to give that a port.
                - {name: as-metrics, containerPort: 44217}
              # Ray's agent: it checks the raylet, and on the head the GCS.
              livenessProbe: &ray-is-alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}

    workerGroupSpecs:
      - groupName: generator
        replicas: 2
        minReplicas: 1
        maxReplicas: 8
        # A light replica here would keep an idle pod, and its GPU, from being given back.
        labels:
          gpt2-serve/dedicated: "true"
        rayStartParams:
          object-store-memory: *object-store
        template:
          metadata: *pod-metadata
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *pod-security
            # Longer than Ray's drain, below.
            terminationGracePeriodSeconds: &grace 450
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {app: gpt2-serve, ray.io/group: generator}
            volumes: &volumes
              - {name: models, emptyDir: {}}
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                envFrom: *settings
                env: &worker-env
                  - *api-keys
                  - *database-url
                  - *hf-token
                  - *keepalive-time
                  - *keepalive-timeout
                  # On SIGTERM: up to 120 s for replacements to start, then 300 s for streams to finish.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "420"}
                volumeMounts: &mounts
                  - {name: models, mountPath: /models}
                ports: &worker-ports
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                livenessProbe: *ray-is-alive
                # Serve's proxy, which fails this as soon as it starts to drain. Not /health, which would
                # take every pod out of the Service whenever the generators are being replaced.
                readinessProbe: &proxy-is-ready
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2

      - groupName: light
        replicas: 2
        minReplicas: 2
        # One more than any deployment's most, for the replacement of a pod that is draining.
        maxReplicas: 5
        rayStartParams:
          num-cpus: "0"  # which keeps generators away
          object-store-memory: *object-store
        template:
          metadata: *pod-metadata
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *pod-security
            terminationGracePeriodSeconds: *grace
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {app: gpt2-serve, ray.io/group: light}
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                envFrom: *settings
                env: *worker-env
                volumeMounts: *mounts
                ports: *worker-ports
                livenessProbe: *ray-is-alive
                readinessProbe: *proxy-is-ready
                resources:
                  requests: {cpu: "2", memory: 6Gi}
                  limits: {memory: 6Gi}
