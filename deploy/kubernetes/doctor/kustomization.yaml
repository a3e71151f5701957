# Tells whether a cluster will do. It runs in whichever namespace it is applied to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
