# Sandboxes have no network. This is the second wall, around the server itself.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: executor
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: executor
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              nsjail-executor/client: "true"
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: executor
      ports:
        - port: 50051
    - from:
        - namespaceSelector:
            matchLabels:
              nsjail-executor/metrics: "true"
      ports:
        - port: 9090
  # Replicas dial each other by address, and nothing else: not even DNS.
  egress:
    - to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: executor
      ports:
        - port: 50051
