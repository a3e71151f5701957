# The executor beside an application. It runs in whichever namespace it is applied to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - store.yaml
configMapGenerator:
  - name: orchestrator
    files: [orchestrator.py]
