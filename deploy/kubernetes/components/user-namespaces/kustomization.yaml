# For `nodes`, where user.max_user_namespaces is 0, as on Bottlerocket. It lets every process on
# those nodes make user namespaces: see docs/proxies.md. It has not been run on such a cluster.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: executor-profiles}
    patch: |
      - op: add
        path: /spec/template/spec/initContainers/-
        value:
          name: user-namespaces
          image: nsjail-executor
          command:
            - sh
            - -ec
            - |
              limit=/proc/sys/user/max_user_namespaces
              if [ "$(cat "$limit")" = 0 ]; then echo 65536 >"$limit"; fi
          # Only a privileged container can write to /proc/sys.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
