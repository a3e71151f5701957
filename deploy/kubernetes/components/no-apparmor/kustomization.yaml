# For nodes without AppArmor, whose kubelet refuses a pod that names a profile.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|Job, name: executor|executor-doctor}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/name, value: executor}
      - {op: remove, path: /spec/template/spec/containers/0/securityContext/appArmorProfile}
  - target: {kind: Deployment, name: orchestrator}
    patch: |
      - {op: test, path: /spec/template/spec/initContainers/0/name, value: executor}
      - {op: remove, path: /spec/template/spec/initContainers/0/securityContext/appArmorProfile}
