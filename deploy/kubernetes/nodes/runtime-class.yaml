# Gives a container its own cgroup to divide among sandboxes. The handler has to be in each node's
# containerd configuration: see containerd.toml.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cgroup-writable
handler: cgroup-writable
