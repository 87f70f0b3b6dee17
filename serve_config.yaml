# Run with scripts/serve, or with `serve run serve_config.yaml` in an installed checkout.
proxy_location: EveryNode

http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars: # gpt2_serve/cluster/options.py gives the reasons
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.middleware
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.controller.setup
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "120"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "30"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2147483647"

applications:
  - name: gpt2
    route_prefix: /
    import_path: deployments.app:build

    # The settings: docs/settings.md lists them all. GPT2_SERVE_<NAME> in the environment wins over these.
    # The builder sizes each deployment for the cluster that it finds.
    args:
      model: openai-community/gpt2
      device: auto
      precision: auto

    deployments:
      - name: Generator
        # Its @serve.batch. `serve deploy` applies a change here with no restart.
        user_config:
          max_batch_size: 32
          batch_wait_timeout_s: 0.002
