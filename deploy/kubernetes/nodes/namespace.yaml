# Writing to a node is beyond `baseline`, so the installer has a namespace to itself.
apiVersion: v1
kind: Namespace
metadata:
  name: executor-nodes
  labels:
    pod-security.kubernetes.io/enforce: privileged
