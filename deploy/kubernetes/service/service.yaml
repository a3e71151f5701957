# Any replica takes any call, so no affinity is needed.
apiVersion: v1
kind: Service
metadata:
  name: executor
spec:
  selector:
    app.kubernetes.io/name: executor
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
