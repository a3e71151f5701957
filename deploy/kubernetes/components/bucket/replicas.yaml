# One name for every replica's address, by which sessions are listed.
apiVersion: v1
kind: Service
metadata:
  name: executor-replicas
  namespace: executor
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: executor
  ports:
    - {name: grpc, port: 50051}
