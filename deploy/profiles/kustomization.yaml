# The two profiles as a ConfigMap, for ../kubernetes/nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: executor-profiles
    files: [apparmor, seccomp.json]
