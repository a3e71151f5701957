# Replicas behind one address. They wait for the Secret "executor": see docs/deploy.md.
# With the component `bucket`, their sessions outlive them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: executor
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
