# For `serve run` or `serve deploy`, or as the `serveConfigV2` of a KubeRay RayService.
# docs/ray.md describes it.
http_options:
  host: 127.0.0.1  # KubeRay needs 0.0.0.0.
  port: 8000

applications:
  - name: sharkrun
    import_path: sharkrun.cluster:build_app
    args:
      vmfb: /models/model.vmfb  # The same path on every machine.
      replicas: 1-2
      replica_queue: 32
      threads: 1  # The CPUs that each replica takes.
