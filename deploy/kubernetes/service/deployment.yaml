apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels:
      app.kubernetes.io/name: executor
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: executor
    spec:
      runtimeClassName: cgroup-writable
      automountServiceAccountToken: false
      # The Service's name would otherwise fill the environment with EXECUTOR_* variables.
      enableServiceLinks: false
      # The preStop pause and EXECUTOR_SHUTDOWN_GRACE, with time left to clean up.
      terminationGracePeriodSeconds: 630
      securityContext:
        fsGroup: 10001
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: executor
      containers:
        - name: executor
          image: nsjail-executor
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: EXECUTOR_LISTEN, value: "0.0.0.0:50051"}
            - {name: EXECUTOR_METRICS_LISTEN, value: "0.0.0.0:9090"}
            - {name: EXECUTOR_ADVERTISE, value: "$(POD_IP):50051"}
            - {name: EXECUTOR_TOKENS_FILE, value: /etc/executor/tokens}
            - {name: EXECUTOR_REPLICA_SECRET_FILE, value: /etc/executor/replica-secret}
            - {name: EXECUTOR_ENFORCEMENT, value: cgroup}
            # `restricted` keeps the container's /proc masked, so a sandbox cannot mount its own.
            - {name: EXECUTOR_PROC, value: "false"}
            - {name: EXECUTOR_SHUTDOWN_GRACE, value: "600"}
            - {name: EXECUTOR_DRAIN_SESSIONS, value: "true"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since a restart ends every session.
          livenessProbe:
            grpc: {port: 50051}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Lets load balancers drop the pod before it starts to refuse new work.
            preStop:
              sleep: {seconds: 5}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: Localhost
              localhostProfile: nsjail-executor.json
            appArmorProfile:
              type: Localhost
              localhostProfile: nsjail-executor
          resources:
            # The server admits work up to the memory limit, so all of it is requested.
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: secrets, mountPath: /etc/executor, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: executor
            defaultMode: 0440
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
