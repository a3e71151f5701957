# Prepares the nodes. Apply it once for a cluster, before the rest.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: executor-nodes
resources:
  - namespace.yaml
  - runtime-class.yaml
  - installer.yaml
  - ../../profiles
