# For nodes that cannot give a container a writable cgroup. A watchdog then samples what sandboxes
# use, and code that outruns it can take the whole pod down: see docs/hosts.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|Job, name: executor|executor-doctor}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          spec:
            runtimeClassName: null
            containers:
              - name: executor
                env:
                  - {name: EXECUTOR_ENFORCEMENT, value: watchdog}
                  - {name: EXECUTOR_ALLOW_WATCHDOG_BEYOND_LOOPBACK, value: "true"}
  - target: {kind: Deployment, name: orchestrator}
    patch: |
      kind: any
      metadata: {name: any}
      spec:
        template:
          spec:
            runtimeClassName: null
            initContainers:
              - name: executor
                env:
                  - {name: EXECUTOR_ENFORCEMENT, value: watchdog}
